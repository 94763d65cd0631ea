"""Answers a request for speech with an audio file or with server-sent events, sent as the sound is made."""

import asyncio
import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi.responses import Response

from qwen25_omni_neuron.engine.options import DEFAULT_VOICE, SPEECH_OPTIONS
from qwen25_omni_neuron.engine.outputs import AudioChunk, Reply, Samples
from qwen25_omni_neuron.progress import log
from qwen25_omni_neuron.serving.audio_formats import MEDIA_TYPES, FileEncoder
from qwen25_omni_neuron.serving.http.errors import spelled_as
from qwen25_omni_neuron.serving.http.responses import ByteStream, EventStream
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.serving.speech.request import SpeechBody
from qwen25_omni_neuron.serving.speech.tempo import Tempo
from qwen25_omni_neuron.serving.voices import VoiceId

Parts = AsyncGenerator[bytes | Reply]


async def speech_response(service: Service, body: SpeechBody) -> Response:
    """Returns once the first sound is made, so that an error until then has its own status."""
    service.check_model(body.model)
    parts, stall_seconds = _parts(service, body), service.config.stall_seconds
    if body.stream_format == "sse":
        events = _events(parts)
        return EventStream(await anext(events), events, stall_seconds)
    data = _data(parts)
    return ByteStream(await anext(data, b""), data, stall_seconds, MEDIA_TYPES[body.audio_format])


async def _parts(service: Service, body: SpeechBody) -> Parts:
    """The file's bytes, piece by piece, and last the reply."""
    voice = body.voice.id if isinstance(body.voice, VoiceId) else body.voice
    given = {name: getattr(body, name) for name in SPEECH_OPTIONS}
    options = service.options(**given | {"voice": DEFAULT_VOICE if voice is None else voice})
    tempo, encoder = Tempo(body.speed or 1), FileEncoder(body.audio_format)

    def encode(samples: Samples) -> bytes:
        return encoder.push(tempo.push(samples))

    with spelled_as({"text": "input"}):
        async with service.speak(body.input, options) as events:
            async for event in events:
                if isinstance(event, AudioChunk) and (data := await asyncio.to_thread(encode, event.audio)):
                    yield data
    assert isinstance(event, Reply)
    if data := encoder.push(tempo.finish()) + encoder.finish():
        yield data
    yield event


async def _events(parts: Parts) -> AsyncGenerator[dict[str, Any]]:
    async with aclosing(parts):
        async for part in parts:
            if isinstance(part, bytes):
                yield {"type": "speech.audio.delta", "audio": base64.b64encode(part).decode()}
                continue
            read, made = len(part.token_ids), len(part.codes)
            usage = {"input_tokens": read, "output_tokens": made, "total_tokens": read + made}
            warnings = {"warnings": part.warnings} if part.warnings else {}
            yield {"type": "speech.audio.done", "usage": usage, **warnings}


async def _data(parts: Parts) -> AsyncGenerator[bytes]:
    async with aclosing(parts):
        async for part in parts:
            if isinstance(part, bytes):
                yield part
                continue
            for warning in part.warnings:  # the headers have gone, and a file has no place for them
                log.warning("%s", warning)
