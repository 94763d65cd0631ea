"""Chat completions, whole and streamed."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Iterable
from dataclasses import asdict
from typing import Any

from qwen25_omni_neuron.engine.outputs import (
    AudioChunk,
    Reply,
    TextDelta,
    TokenLogprob,
    ToolCall,
    ToolCallDelta,
)
from qwen25_omni_neuron.serving.chat.audio import StreamEncoder, encode_whole
from qwen25_omni_neuron.serving.chat.ignored import ignored_warnings, warnings_field
from qwen25_omni_neuron.serving.chat.request import ChatRequest
from qwen25_omni_neuron.serving.http.errors import spelled_as
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.serving.turns import LIFETIME_SECONDS

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # as at OpenAI, since JSON has no infinity


class Completion:
    """Answers one chat request in OpenAI's shapes."""

    def __init__(self, service: Service, request: ChatRequest) -> None:
        service.check_model(request.model)
        self._service, self._request = service, request
        self._speaks = request.options.voice is not None
        now = int(time.time())
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": now, "model": service.model_name}
        self._audio: Json = {"id": f"audio_{uuid.uuid4().hex}", "expires_at": now + LIFETIME_SECONDS}

    async def whole(self) -> Json:
        """Runs the request, and returns the finished completion."""
        with spelled_as(self._request.spellings):
            reply = await self._service.generate(self._request.messages, self._request.options)
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.tool_calls:
            message |= {"content": reply.text or None, "tool_calls": list(map(_call, reply.tool_calls))}
        if reply.audio is not None:
            data = await asyncio.to_thread(encode_whole, self._request.audio_format, reply.audio)
            message["audio"] = {**self._audio, "data": data, "transcript": reply.spoken_text}
            await self._service.turns.put(self._audio["id"], reply.spoken_text or "")
        logprobs = None if reply.logprobs is None else _logprobs(reply.logprobs)
        choice = {
            "index": 0,
            "message": message,
            "logprobs": logprobs,
            "finish_reason": _finish_reason(reply),
        }
        return {
            **self._head,
            "object": "chat.completion",
            "choices": [choice],
            "usage": asdict(reply.usage),
            **self._warnings(reply),
        }

    async def chunks(self) -> AsyncGenerator[Json]:
        """Streams the reply. Ids, names, the role and the expiry are sent once, as clients concatenate."""
        request = self._request
        encoder, calls = StreamEncoder(request.audio_format), 0
        with spelled_as(request.spellings):
            async with self._service.stream(request.messages, request.options, exact_speech=False) as events:
                opening = {"audio": {**self._audio, "transcript": ""}} if self._speaks else {"content": ""}
                yield self._chunk({"role": "assistant", **opening})
                async for event in events:
                    if isinstance(event, TextDelta):
                        yield self._chunk(self._text_delta(event.text), logprobs=event.logprobs)
                    elif isinstance(event, ToolCallDelta):
                        more = {"function": {"arguments": event.arguments}}
                        call = _call(event) if event.index == calls else more
                        calls = event.index + 1
                        yield self._chunk({"tool_calls": [{"index": event.index, **call}]})
                    elif isinstance(event, AudioChunk):
                        if data := await asyncio.to_thread(encoder.push, event.audio):
                            yield self._chunk({"audio": {"data": data}})
                    else:
                        reply = event
        if self._speaks:
            await self._service.turns.put(self._audio["id"], reply.spoken_text or "")
            yield self._chunk({"audio": {"data": encoder.finish()}})
        yield self._chunk({}, _finish_reason(reply)) | self._warnings(reply)
        if request.include_usage:
            yield self._chunk({}) | {"choices": [], "usage": asdict(reply.usage)}

    def _warnings(self, reply: Reply) -> Json:
        return warnings_field([*ignored_warnings(self._request.ignored), *reply.warnings])

    def _text_delta(self, text: str) -> Json:
        return {"audio": {"transcript": text}} if self._speaks else {"content": text}

    def _chunk(
        self, delta: Json, finish_reason: str | None = None, logprobs: tuple[TokenLogprob, ...] = ()
    ) -> Json:
        scores = _logprobs(logprobs) if logprobs else None
        choice = {"index": 0, "delta": delta, "logprobs": scores, "finish_reason": finish_reason}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}


def logprobs_as_json(tokens: Iterable[TokenLogprob]) -> list[Json]:
    """Lists tokens with their log probabilities and their likeliest alternatives."""
    return [_scored(token) | {"top_logprobs": list(map(_scored, token.top_logprobs))} for token in tokens]


def _scored(token: TokenLogprob) -> Json:
    return {"token": token.token, "bytes": list(token.bytes), "logprob": max(token.logprob, LEAST_LOGPROB)}


def _logprobs(tokens: Iterable[TokenLogprob]) -> Json:
    return {"content": logprobs_as_json(tokens), "refusal": None}


def _call(call: ToolCall | ToolCallDelta) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _finish_reason(reply: Reply) -> str:
    """Returns the finish reason. Cut speech gives `length` too, unless the reply ended in tool calls."""
    speech_cut = reply.finish_reason == "stop" and reply.speech_finish_reason == "length"
    return "length" if speech_cut else reply.finish_reason
