"""Checks the tool calls that an assistant's earlier message holds."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

from qwen25_omni_neuron.inputs.refusals import malformed
from qwen25_omni_neuron.validation import brief

MAX_NAME_LENGTH = 256


@dataclass(frozen=True)
class PastCall:
    """A call that the model made in an earlier turn."""

    id: str | None
    name: str
    arguments: str  # as the model wrote them, so perhaps not valid JSON


def parse_tool_calls(calls: Any, place: str) -> tuple[PastCall, ...]:
    """Checks a message's `tool_calls`, as a reply, OpenAI or transformers gives them."""
    if not isinstance(calls, list | tuple):
        raise malformed(f"{place} must be a list, not {type(calls).__name__}.")
    return tuple(_call(call, f"{place}[{index}]") for index, call in enumerate(calls))


def parse_call_id(value: Any, place: str) -> str | None:
    """Checks the id that pairs a result with its call. It may be absent."""
    if value is not None and not isinstance(value, str):
        raise malformed(f"{place} must be a string, not {brief(value)}.")
    return value


def _call(call: Any, place: str) -> PastCall:
    if is_dataclass(call):  # a reply's own `ToolCall`
        call = vars(call)
    function = call.get("function", call) if isinstance(call, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if function is None or not isinstance(name, str):
        example = {"id": "call_1", "function": {"name": "f", "arguments": "{}"}}
        raise malformed(f"{place} must be a dict such as {example}.")
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable() or {'"', "\\"} & set(name):
        wanted = f"1 to {MAX_NAME_LENGTH} printable characters, with no double quote or backslash"
        raise malformed(f"{place} has the name {brief(name)}. Give {wanted}.")
    arguments = _arguments(function.get("arguments"), place)
    return PastCall(parse_call_id(call.get("id"), f"{place}.id"), name, arguments)


def _arguments(value: Any, place: str) -> str:
    if isinstance(value, Mapping):
        try:
            return json.dumps(dict(value), ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            cause = f"The arguments at {place} cannot be written as JSON ({error})"
            raise malformed(f"{cause}. Give plain values.") from error
    if value is not None and not isinstance(value, str):
        raise malformed(f"The arguments at {place} must be a JSON string or a dict, not {brief(value)}.")
    text = (value or "").strip()
    return "{}" if text in ("", "null") else text  # how clients replay a call that had no arguments
