"""Chat completions, whole and streamed."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator
from dataclasses import asdict
from typing import Any

from qwen25_omni_neuron.engine.outputs import AudioChunk, Reply, TextDelta
from qwen25_omni_neuron.serving.chat.audio_formats import StreamEncoder, encode_whole
from qwen25_omni_neuron.serving.chat.request import ChatRequest
from qwen25_omni_neuron.serving.chat.turns import LIFETIME_SECONDS
from qwen25_omni_neuron.serving.service import Service

Json = dict[str, Any]


class Completion:
    def __init__(self, service: Service, request: ChatRequest) -> None:
        service.check_model(request.model)
        self._service, self._request = service, request
        self._speaks = request.options.voice is not None
        now = int(time.time())
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": now, "model": service.model_name}
        self._audio: Json = {"id": f"audio_{uuid.uuid4().hex}", "expires_at": now + LIFETIME_SECONDS}

    async def whole(self) -> Json:
        reply = await self._service.generate(self._request.messages, self._request.options)
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.audio is not None:
            data = await asyncio.to_thread(encode_whole, self._request.audio_format, reply.audio)
            message["audio"] = {**self._audio, "data": data, "transcript": reply.text}
            await self._remember(reply)
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(reply)}
        return {
            **self._head,
            "object": "chat.completion",
            "choices": [choice],
            "usage": asdict(reply.usage),
            **_warnings(reply),
        }

    async def chunks(self) -> AsyncGenerator[Json]:
        """Clients join strings and add numbers across chunks, so the role, id and expiry are sent once."""
        request = self._request
        encoder = StreamEncoder(request.audio_format)
        async with self._service.stream(request.messages, request.options, exact_speech=False) as events:
            opening = {"audio": {**self._audio, "transcript": ""}} if self._speaks else {"content": ""}
            yield self._chunk({"role": "assistant", **opening})
            async for event in events:
                if isinstance(event, TextDelta):
                    yield self._chunk(
                        {"audio": {"transcript": event.text}} if self._speaks else {"content": event.text}
                    )
                elif isinstance(event, AudioChunk):
                    if data := await asyncio.to_thread(encoder.push, event.audio):
                        yield self._chunk({"audio": {"data": data}})
                else:
                    reply = event
        if self._speaks:
            await self._remember(reply)
            yield self._chunk({"audio": {"data": encoder.finish()}})
        yield self._chunk({}, _finish_reason(reply)) | _warnings(reply)
        if request.include_usage:
            yield self._chunk({}) | {"choices": [], "usage": asdict(reply.usage)}

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}

    async def _remember(self, reply: Reply) -> None:
        await self._service.turns.put(self._audio["id"], reply.text, self._audio["expires_at"])


def _finish_reason(reply: Reply) -> str:
    """Speech that was cut counts too."""
    return "length" if "length" in (reply.finish_reason, reply.speech_finish_reason) else "stop"


def _warnings(reply: Reply) -> Json:
    return {"warnings": reply.warnings} if reply.warnings else {}
