"""Text completions, whole and streamed."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from qwen25_omni_neuron.engine.outputs import PromptLogprobs, Reply, TextDelta, count_usage
from qwen25_omni_neuron.serving.chat.ignored import ignored_warnings, warnings_field
from qwen25_omni_neuron.serving.completions.logprobs import Json, LogprobLists
from qwen25_omni_neuron.serving.completions.request import CompletionsRequest
from qwen25_omni_neuron.serving.fan_out import fan_out
from qwen25_omni_neuron.serving.service import Service


class TextCompletion:
    """Answers one request in OpenAI's shapes, with a choice for each of its prompts."""

    def __init__(self, service: Service, request: CompletionsRequest) -> None:
        self._service, self._request, self._replies = service, request, list[Reply]()
        self._head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": service.model_name,
        }

    async def whole(self) -> Json:
        """Runs the prompts side by side, and returns the finished completion."""

        async def answer(index: int, admitted: Callable[[], None]) -> Json:
            async with aclosing(self._pieces(index, admitted)) as pieces:
                return _joined([piece async for piece in pieces])

        choices = await fan_out(self._service, range(len(self._request.prompts)), answer)
        in_order = [choices[index] for index in sorted(choices)]
        return {**self._head, "choices": in_order, "usage": self._usage(), **self._warnings()}

    async def chunks(self) -> AsyncGenerator[Json]:
        """Streams the choices, one after another."""
        for index in range(len(self._request.prompts)):
            async with aclosing(self._pieces(index)) as pieces:
                async for piece in pieces:
                    is_last = len(self._replies) == len(self._request.prompts)
                    yield {**self._head, "choices": [piece], **(self._warnings() if is_last else {})}
        if self._request.include_usage:
            yield {**self._head, "choices": [], "usage": self._usage()}

    async def _pieces(self, index: int, admitted: Callable[[], None] = lambda: None) -> AsyncGenerator[Json]:
        """Yields one choice in pieces: the echo, the reply as it is written, and last why it ended."""
        request = self._request
        prompt, echo, options = request.prompts[index], request.echoes[index], request.options
        lists = LogprobLists(self._service.omni.engine.model.prompts.tokenizer.backend_tokenizer)

        def piece(text: str, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
            return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}

        async with self._service.stream_prompt(prompt, options) as events:
            admitted()
            if echo and not options.scores_prompt:
                yield piece(echo)
            event: Any
            async for event in events:
                if isinstance(event, PromptLogprobs):
                    token_ids = prompt.token_ids.tolist()
                    yield piece(echo, await asyncio.to_thread(lists.of_prompt, token_ids, event.scores, echo))
                elif isinstance(event, TextDelta) and request.wants_reply:
                    yield piece(event.text, lists.of_reply(event.logprobs) if options.logprobs else None)
        self._replies.append(event)
        yield piece("", None, event.finish_reason if request.wants_reply else "length")

    def _usage(self) -> Json:
        cached = sum(each.usage.prompt_tokens_details.cached_tokens for each in self._replies)
        written = sum(len(each.token_ids) for each in self._replies) * self._request.wants_reply
        return asdict(count_usage(self._request.prompts, cached, written, 0))

    def _warnings(self) -> Json:
        own = dict.fromkeys(text for each in self._replies for text in each.warnings)
        return warnings_field([*ignored_warnings(self._request.ignored), *own])


def _joined(pieces: list[Json]) -> Json:
    lists = [each["logprobs"] for each in pieces if each["logprobs"]]
    logprobs = (
        {name: [entry for each in lists for entry in each[name]] for name in lists[0]} if lists else None
    )
    return pieces[-1] | {"text": "".join(each["text"] for each in pieces), "logprobs": logprobs}
