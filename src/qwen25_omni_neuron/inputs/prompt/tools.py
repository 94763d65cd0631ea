"""Writes tools, calls and results as text, in the format that Qwen2.5's text models were trained on."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

from qwen25_omni_neuron.inputs.messages.json_file import is_too_deep
from qwen25_omni_neuron.inputs.messages.parsing import Message
from qwen25_omni_neuron.inputs.messages.tool_calls import PastCall

Tools = Sequence[Mapping[str, Any]]
Clean = Callable[[str], str]  # makes a caller's text safe to put beside markers and tags

# These are Qwen's words, which the model must see exactly.
_SECTION = """

# Tools

You may call one or more functions to assist with the user query.

You are provided with function signatures within <tools></tools> XML tags:
<tools>
%s
</tools>

For each function call, return a json object with function name and arguments within \
<tool_call></tool_call> XML tags:
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call>"""
_TAG_START = re.compile(r"<(?=[ /]{0,4}(?:tools|tool_call|tool_response)\b)", re.IGNORECASE)


def uses_tools(messages: list[Message], tools: Tools | None) -> bool:
    """Whether a conversation has any tool, call or result."""
    return bool(tools) or any(message.calls or message.role == "tool" for message in messages)


def in_call_order(messages: list[Message]) -> list[Message]:
    """Sorts each run of results as their calls were. The format has no ids, so only order pairs them."""
    ordered: list[Message] = []
    for are_results, run in _runs(messages):
        calls = ordered[-1].calls if are_results and ordered else ()
        places = {call.id: index for index, call in enumerate(calls) if call.id}
        ordered += sorted(run, key=lambda message: places.get(message.call_id or "", len(calls)))
    return ordered


def pairing_warnings(messages: list[Message]) -> list[str]:
    """Warns if tool results do not match the calls before them, since the model pairs them by order."""
    calls: tuple[PastCall, ...] = ()
    for are_results, run in _runs(messages):
        if are_results:
            called, answered = {call.id for call in calls}, {message.call_id for message in run}
            if len(run) != len(calls) or (None not in called | answered and called != answered):
                return [
                    "The tool messages do not match the calls before them, so the model may take a result "
                    "for another call's. Give each call one result, with its id as tool_call_id."
                ]
        calls = run[-1].calls
    return []


def escape_tags(text: str) -> str:
    """Escapes the tool tags in a caller's text. Most are not special tokens, so masking cannot hide them."""
    return _TAG_START.sub("&lt;", text)


def as_plain_turns(messages: list[Message], tools: Tools, clean: Clean, system_prompt: str) -> list[Message]:
    """Rewrites a conversation for a template that knows no tools. `system_prompt` is that template's own."""
    turns: list[Message] = []
    for are_results, run in _runs(messages):
        turns += [_results(run)] if are_results else [_with_calls(message, clean) for message in run]
    if tools:
        signatures = "\n".join(clean(json.dumps(tool, ensure_ascii=False)) for tool in tools)
        system = turns.pop(0).parts if turns[0].role == "system" else (system_prompt,)
        turns.insert(0, Message("system", (*system, _SECTION % signatures)))
    return turns


def tool_fields(message: Message, clean: Clean) -> dict[str, Any]:
    """A message's keys for a template that knows tools. transformers gives it arguments as a dict."""
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": _arguments_value(call)},
        }
        for call in message.calls
    ]
    fields = {"tool_calls": calls, "tool_call_id": message.call_id}
    return cleaned({key: value for key, value in fields.items() if value}, clean)


def cleaned(value: Any, clean: Clean) -> Any:
    """Applies `clean` to every string in a JSON value."""
    if isinstance(value, Mapping):
        return {cleaned(key, clean): cleaned(each, clean) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [cleaned(each, clean) for each in value]
    return clean(value) if isinstance(value, str) else value


def _runs(messages: list[Message]) -> list[tuple[bool, list[Message]]]:
    """Groups neighbouring messages by whether they are results."""
    return [(key, list(run)) for key, run in groupby(messages, lambda message: message.role == "tool")]


def _results(run: list[Message]) -> Message:
    parts = [part for each in run for part in ("\n", "<tool_response>\n", *each.parts, "\n</tool_response>")]
    return Message("user", tuple(parts[1:]))


def _with_calls(message: Message, clean: Clean) -> Message:
    if not message.calls:
        return message
    gap = "\n" if message.text and not message.text.endswith("\n") else ""
    calls = "\n".join(f"<tool_call>\n{clean(_call_json(call))}\n</tool_call>" for call in message.calls)
    return Message(message.role, (*message.parts, gap + calls))


def _call_json(call: PastCall) -> str:
    """A call as JSON. Valid arguments keep the model's own spelling, so that the prefix cache hits."""
    is_valid = _arguments_value(call) is not call.arguments
    arguments = call.arguments if is_valid else json.dumps(call.arguments, ensure_ascii=False)
    return f'{{"name": "{call.name}", "arguments": {arguments}}}'


def _arguments_value(call: PastCall) -> Any:
    """A call's parsed arguments, or their string if they are invalid JSON or nested too deeply."""
    try:
        value = json.loads(call.arguments)
        json.dumps(value, ensure_ascii=False).encode()  # an escape may have stood for half a character
    except (ValueError, RecursionError):
        return call.arguments
    return call.arguments if is_too_deep(value) else value
