"""A response's output items, and the events that tell of them as they grow."""

import uuid
from collections.abc import Iterator

from qwen25_omni_neuron.engine.outputs import TextDelta, TokenLogprob, ToolCallDelta
from qwen25_omni_neuron.serving.chat.completion import logprobs_as_json
from qwen25_omni_neuron.serving.responses.input import Json


class Output:
    """Builds messages and function calls from a reply's deltas. Only the last item is ever open."""

    def __init__(self) -> None:
        self.items: list[Json] = []
        self._logprobs: list[TokenLogprob] = []  # of tokens whose text has not come yet

    def add(self, delta: TextDelta | ToolCallDelta) -> Iterator[Json]:
        """Adds a delta, and yields its events."""
        if isinstance(delta, ToolCallDelta):
            yield from self._add_arguments(delta)
            return
        self._logprobs += delta.logprobs
        if delta.text:
            yield from self._add_text(delta.text)

    def finish(self, status: str) -> Iterator[Json]:
        """Closes the last item. A reply with nothing in it gets an empty message."""
        if not self.items or (self._logprobs and self._in_message):
            yield from self._add_text("")
        yield from self._close(status)

    @property
    def _in_message(self) -> bool:
        return bool(self.items) and self.items[-1]["type"] == "message"

    def _add_text(self, text: str) -> Iterator[Json]:
        if not self._in_message:
            yield from self._open("msg", type="message", role="assistant", content=[])
            empty = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            self.items[-1] = {**self.items[-1], "content": [{**empty, "logprobs": []}]}
            yield self._part_event("content_part.added", part=empty)
        part, logprobs = self.items[-1]["content"][0], logprobs_as_json(self._logprobs)
        part["text"] += text
        part["logprobs"] += logprobs
        self._logprobs = []
        yield self._part_event("output_text.delta", delta=text, logprobs=logprobs)

    def _add_arguments(self, delta: ToolCallDelta) -> Iterator[Json]:
        self._logprobs = []  # a call has no place for them
        if not self.items or self.items[-1].get("call_id") != delta.id:
            yield from self._open("fc", type="function_call", call_id=delta.id, name=delta.name, arguments="")
        if delta.arguments:
            self.items[-1]["arguments"] += delta.arguments
            yield self._content_event("function_call_arguments.delta", delta=delta.arguments)

    def _open(self, prefix: str, **fields: object) -> Iterator[Json]:
        if self.items:
            yield from self._close("completed")
        self.items.append({"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **fields})
        yield self._event("output_item.added", item=dict(self.items[-1]))

    def _close(self, status: str) -> Iterator[Json]:
        item = self.items[-1]
        if self._in_message:
            part = item["content"][0]
            yield self._part_event("output_text.done", text=part["text"], logprobs=part["logprobs"])
            yield self._part_event("content_part.done", part=part)
        else:
            whole = {"name": item["name"], "arguments": item["arguments"]}
            yield self._content_event("function_call_arguments.done", **whole)
        item["status"] = status
        yield self._event("output_item.done", item=item)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "output_index": len(self.items) - 1, **fields}

    def _content_event(self, kind: str, **fields: object) -> Json:
        return self._event(kind, item_id=self.items[-1]["id"], **fields)

    def _part_event(self, kind: str, **fields: object) -> Json:
        return self._content_event(kind, content_index=0, **fields)
