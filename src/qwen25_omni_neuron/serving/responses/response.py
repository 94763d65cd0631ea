"""Responses, whole and streamed."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import count

from qwen25_omni_neuron.engine.outputs import Reply, TextDelta, ToolCallDelta, Usage
from qwen25_omni_neuron.serving.chat.ignored import warnings_field
from qwen25_omni_neuron.serving.http.errors import describe, spelled_as
from qwen25_omni_neuron.serving.responses.input import Json
from qwen25_omni_neuron.serving.responses.output import Output
from qwen25_omni_neuron.serving.responses.request import ResponsesRequest
from qwen25_omni_neuron.serving.service import Service


class ModelResponse:
    """Answers one request to `/v1/responses` in OpenAI's shapes."""

    def __init__(self, service: Service, request: ResponsesRequest) -> None:
        service.check_model(request.chat.model)
        self._service, self._request, self._output = service, request, Output()
        self._head = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.model_name,
        }

    async def whole(self) -> Json:
        """Runs the request, and returns the finished response."""
        *_, last = [event async for event in self._run()]
        response: Json = last["response"]
        return response

    async def events(self) -> AsyncGenerator[Json]:
        """Streams the response. An error before the first event is raised, and a later one is sent."""
        numbers = count()
        async with aclosing(self._run()) as events:
            yield await anext(events) | {"sequence_number": next(numbers)}
            try:
                async for event in events:
                    yield event | {"sequence_number": next(numbers)}
            except Exception as error:
                failure = error_event(error, next(numbers))
                yield failure
                yield self._failed(failure["message"]) | {"sequence_number": next(numbers)}

    async def _run(self) -> AsyncGenerator[Json]:
        chat = self._request.chat
        with self._request.wording.of_errors(), spelled_as(chat.spellings):
            async with self._service.stream(chat.messages, chat.options, exact_speech=False) as events:
                yield self._event("in_progress") | {"type": "response.created"}
                yield self._event("in_progress")
                async for event in events:
                    if isinstance(event, TextDelta | ToolCallDelta):
                        for told in self._output.add(event):
                            yield told
        assert isinstance(event, Reply)
        cut = event.finish_reason == "length"
        status = "incomplete" if cut else "completed"
        for told in self._output.finish(status):
            yield told
        ending: Json = {"usage": _usage(event.usage)}
        if cut:
            ending["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            ending["completed_at"] = int(time.time())
        ending |= warnings_field([*self._request.warnings, *map(self._request.wording, event.warnings)])
        yield self._event(status, **ending)

    def _failed(self, message: str) -> Json:
        if self._output.items:
            self._output.items[-1]["status"] = "incomplete"
        # OpenAI's type has a closed list of codes, so ours is only in the `error` event.
        return self._event("failed", error={"code": "server_error", "message": message})

    def _event(self, status: str, **fields: object) -> Json:
        unset = dict.fromkeys(("error", "incomplete_details", "usage"))
        state = {"status": status, "output": list(self._output.items), **unset, **fields}
        return {"type": f"response.{status}", "response": self._head | self._request.settings | state}


def error_event(error: Exception, sequence_number: int) -> Json:
    """A stream's `error` event. OpenAI's type has flat fields, but its client raises only for nested ones."""
    body = describe(error)[1]
    return {**body["error"], **body, "type": "error", "sequence_number": sequence_number}


def _usage(usage: Usage) -> Json:
    cached = usage.prompt_tokens_details.cached_tokens
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage.total_tokens,
    }
