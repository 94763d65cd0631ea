"""Answers a request for speech with an audio file or with server-sent events, sent as the sound is made."""

import asyncio
import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, cast

from fastapi.responses import Response

from qwen25_omni_neuron.engine.options import DEFAULT_VOICE, SPEECH_OPTIONS, Options
from qwen25_omni_neuron.engine.outputs import AudioChunk, Reply, Samples
from qwen25_omni_neuron.progress import log
from qwen25_omni_neuron.serving.audio_formats import MEDIA_TYPES, SENT_WHOLE, FileEncoder
from qwen25_omni_neuron.serving.http.errors import spelled_as
from qwen25_omni_neuron.serving.http.responses import ByteStream, EventStream
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.serving.speech.request import SpeechBody
from qwen25_omni_neuron.serving.speech.tempo import Tempo
from qwen25_omni_neuron.serving.speech.warnings import check_all_spoken, foreseen_warnings, warning_header
from qwen25_omni_neuron.serving.voices import VoiceId

Parts = AsyncGenerator[bytes | Reply]
_MOST_DELTA_BYTES = 48_000  # some clients cannot read a line of megabytes


async def speech_response(service: Service, body: SpeechBody) -> Response:
    """Returns once the first bytes are ready, so that an error until then has its own status."""
    service.check_model(body.model)
    options, stall_seconds = _options(service, body), service.config.stall_seconds
    media_type = MEDIA_TYPES[body.audio_format]
    response: Response
    if body.stream_format == "sse":
        events = _events(_parts(service, body, options))
        response = EventStream(await anext(events), events, stall_seconds)
    elif body.audio_format in SENT_WHOLE:
        return await _whole(_parts(service, body, options), media_type)
    else:
        data = _data(_parts(service, body, options, is_plain_stream=True))
        response = ByteStream(await anext(data, b""), data, stall_seconds, media_type)
    # Only now has the engine checked the text.
    response.headers.update(warning_header(foreseen_warnings(body.input, options.max_speech_tokens)))
    return response


def _options(service: Service, body: SpeechBody) -> Options:
    voice = body.voice.id if isinstance(body.voice, VoiceId) else body.voice
    given = {name: getattr(body, name) for name in SPEECH_OPTIONS}
    return service.options(**given | {"voice": DEFAULT_VOICE if voice is None else voice})


async def _parts(
    service: Service, body: SpeechBody, options: Options, is_plain_stream: bool = False
) -> Parts:
    """Yields the file's bytes, and last the reply. A plain stream fails if words were lost."""
    tempo, encoder = Tempo(body.speed or 1), FileEncoder(body.audio_format)

    def encode(samples: Samples) -> bytes:
        return encoder.push(tempo.push(samples))

    with spelled_as({"text": "input"}):
        async with service.speak(body.input, options, body.speed or 1) as events:
            async for event in events:
                if isinstance(event, AudioChunk) and (data := await asyncio.to_thread(encode, event.audio)):
                    yield data
    assert isinstance(event, Reply)
    if is_plain_stream:
        for warning in event.warnings:  # the headers have gone, and a file has no place for them
            log.warning("%s", warning)
        check_all_spoken(event, options.max_speech_tokens)
    if data := encoder.push(tempo.finish()) + encoder.finish():
        yield data
    yield event


async def _events(parts: Parts) -> AsyncGenerator[dict[str, Any]]:
    async with aclosing(parts):
        async for part in parts:
            if isinstance(part, bytes):
                for start in range(0, len(part), _MOST_DELTA_BYTES):
                    audio = base64.b64encode(part[start : start + _MOST_DELTA_BYTES]).decode()
                    yield {"type": "speech.audio.delta", "audio": audio}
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


async def _whole(parts: Parts, media_type: str) -> Response:
    *pieces, reply = [part async for part in parts]
    assert isinstance(reply, Reply)
    data = b"".join(cast(list[bytes], pieces))
    return Response(data, headers=warning_header(reply.warnings), media_type=media_type)
