"""Reads tool calls in the format of Qwen2.5's text models, as they are written.

    <tool_call>
    {"name": "get_weather", "arguments": {"city": "Oslo"}}
    </tool_call>

The grammar keeps each call on one line, so a line break ends it.
"""

import re
import secrets
from dataclasses import replace

from qwen25_omni_neuron.engine.outputs import ToolCall, ToolCallDelta

OPENING_TAG, CLOSING_TAG = "<tool_call>", "</tool_call>"
MAX_CALLS = 16  # in one reply, so that a model which repeats itself comes to an end


def header_of(name: str) -> str:
    """Returns the text of a call up to its arguments."""
    return f'{{"name": "{name}", "arguments": '


_HEADER = re.compile(header_of('([^"]+)'))


class ToolCallParser:
    """Parses text that the grammar allowed into tool calls. A call counts once its header is whole."""

    def __init__(self) -> None:
        self.calls: list[ToolCall] = []
        self._held = ""
        self._in_arguments = False

    def add(self, text: str) -> list[ToolCallDelta]:
        """Returns what this text adds to the calls."""
        deltas = []
        for piece in re.findall(r"[^\n]*\n|[^\n]+", text):
            self._held += piece
            header = None if self._in_arguments else _HEADER.match(self._held)
            if header:
                self.calls.append(ToolCall(f"call_{secrets.token_hex(12)}", header[1], ""))
                self._held, self._in_arguments = self._held[header.end() :], True
            if self._in_arguments:
                # A last brace may be the one that closes the call, which is no part of the arguments.
                arguments, call = self._held.removesuffix("\n").removesuffix("}"), self.calls[-1]
                self._held = self._held[len(arguments) :]
                self.calls[-1] = replace(call, arguments=call.arguments + arguments)
                if header or arguments:
                    deltas.append(ToolCallDelta(len(self.calls) - 1, call.id, call.name, arguments))
            if piece.endswith("\n"):
                self._held, self._in_arguments = "", False
        return deltas
