"""Writes items as the messages that the model sees."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

from qwen25_omni_neuron.serving.realtime.items import CallItem, MessageItem, Part, ResultItem
from qwen25_omni_neuron.serving.realtime.settings import SessionConfig

Messages = list[dict[str, Any]]


def as_messages(
    items: Sequence[MessageItem],
    calls: Mapping[str, CallItem],
    settings: SessionConfig,
    output_of: Callable[[ResultItem], str] = ResultItem.output,
) -> Messages:
    """Converts items to chat messages. A result is left out unless `calls`, by id and in order, has its call.

    The prompt has no ids, so only their order pairs results with calls. Each call therefore moves to just
    before its result, however late that came.
    """
    instructions = MessageItem("system", [Part("input_text", settings.instructions)])
    ordered = [*items, instructions] if settings.instructs_last else [instructions, *items]
    answered = {item.call_id for item in items if isinstance(item, ResultItem)}
    messages: Messages = []
    for are_results, run in groupby(ordered, lambda item: isinstance(item, ResultItem)):
        if are_results:
            results = [item for item in run if isinstance(item, ResultItem) and item.call_id in calls]
            ids = {result.call_id for result in results}
            _add_calls(messages, [call for call in calls.values() if call.call_id in ids], are_answered=True)
            messages += [
                {"role": "tool", "tool_call_id": each.call_id, "content": output_of(each)} for each in results
            ]
            continue
        for item in run:
            if isinstance(item, CallItem) and item.status == "completed" and item.call_id not in answered:
                _add_calls(messages, [item], are_answered=False)
            elif content := item.content():
                messages.append({"role": item.role, "content": content})
    return messages or [{"role": "user", "content": ""}]


def _add_calls(messages: Messages, calls: list[CallItem], are_answered: bool) -> None:
    """Adds calls to the last assistant message. Answered calls start a new one if that has calls already."""
    if not calls:
        return
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or (are_answered and "tool_calls" in last):
        messages.append({"role": "assistant", "content": None})
    messages[-1].setdefault("tool_calls", []).extend(call.for_model() for call in calls)
