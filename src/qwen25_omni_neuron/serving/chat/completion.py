"""Chat completions, whole and streamed."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator
from dataclasses import asdict
from typing import Any

from qwen25_omni_neuron.engine.outputs import AudioChunk, Reply, TextDelta
from qwen25_omni_neuron.serving.chat.audio import StreamEncoder, encode_whole
from qwen25_omni_neuron.serving.chat.request import ChatRequest
from qwen25_omni_neuron.serving.http.errors import spelled_as
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.serving.turns import LIFETIME_SECONDS

Json = dict[str, Any]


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
        if reply.audio is not None:
            data = await asyncio.to_thread(encode_whole, self._request.audio_format, reply.audio)
            message["audio"] = {**self._audio, "data": data, "transcript": reply.text}
            await self._service.turns.put(self._audio["id"], reply.text)
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(reply)}
        return {
            **self._head,
            "object": "chat.completion",
            "choices": [choice],
            "usage": asdict(reply.usage),
            **_warnings(reply),
        }

    async def chunks(self) -> AsyncGenerator[Json]:
        """Streams the reply. The role, id and expiry are sent once, since clients add up all chunks."""
        request = self._request
        encoder = StreamEncoder(request.audio_format)
        with spelled_as(request.spellings):
            async with self._service.stream(request.messages, request.options, exact_speech=False) as events:
                opening = {"audio": {**self._audio, "transcript": ""}} if self._speaks else {"content": ""}
                yield self._chunk({"role": "assistant", **opening})
                async for event in events:
                    if isinstance(event, TextDelta):
                        yield self._chunk(self._text_delta(event.text))
                    elif isinstance(event, AudioChunk):
                        if data := await asyncio.to_thread(encoder.push, event.audio):
                            yield self._chunk({"audio": {"data": data}})
                    else:
                        reply = event
        if self._speaks:
            await self._service.turns.put(self._audio["id"], reply.text)
            yield self._chunk({"audio": {"data": encoder.finish()}})
        yield self._chunk({}, _finish_reason(reply)) | _warnings(reply)
        if request.include_usage:
            yield self._chunk({}) | {"choices": [], "usage": asdict(reply.usage)}

    def _text_delta(self, text: str) -> Json:
        return {"audio": {"transcript": text}} if self._speaks else {"content": text}

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}


def _finish_reason(reply: Reply) -> str:
    """`length` if either the text or the speech was cut."""
    return "length" if "length" in (reply.finish_reason, reply.speech_finish_reason) else "stop"


def _warnings(reply: Reply) -> Json:
    return {"warnings": reply.warnings} if reply.warnings else {}
