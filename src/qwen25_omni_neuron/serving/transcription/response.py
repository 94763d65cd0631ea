"""Answers with a whole transcript, or with its events."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from fastapi.responses import Response

from qwen25_omni_neuron.serving.http.responses import EventStream, json_response
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.serving.transcription.request import TranscriptionFields
from qwen25_omni_neuron.serving.transcription.run import transcribe
from qwen25_omni_neuron.transcription.formats import as_json, formatted

CUT_HEADER, DAMAGED_HEADER, TRACKS_HEADER = "X-Transcript-Cut", "X-Recording-Damaged", "X-Tracks-Left-Out"


async def transcription_response(
    service: Service, file: bytes, fields: TranscriptionFields, translate: bool
) -> Response:
    """Transcribes an upload. A stream begins with its first event, so an error before that has a status."""
    if fields.stream:
        events = _events(service, file, fields, translate)
        return EventStream(await anext(events), events, service.config.stall_seconds)
    transcript = await transcribe(service, file, fields, translate)
    headers = {CUT_HEADER: transcript.cut_share} if transcript.cut else {}
    if transcript.recording.losses.damage:
        headers[DAMAGED_HEADER] = "true"
    if transcript.recording.losses.tracks:
        headers[TRACKS_HEADER] = "true"
    body = await asyncio.to_thread(formatted, transcript, fields.response_format)
    if isinstance(body, dict):
        return json_response(body, headers=headers)
    media_type = "text/vtt" if fields.response_format == "vtt" else "text/plain"
    return Response(body, headers=headers, media_type=media_type)


async def _events(
    service: Service, file: bytes, fields: TranscriptionFields, translate: bool
) -> AsyncGenerator[dict[str, Any]]:
    deltas: asyncio.Queue[str | None] = asyncio.Queue()
    work = asyncio.ensure_future(transcribe(service, file, fields, translate, deltas.put_nowait))
    work.add_done_callback(lambda _: deltas.put_nowait(None))
    try:
        while delta := await deltas.get():
            yield {"type": "transcript.text.delta", "delta": delta}
        yield {"type": "transcript.text.done", **as_json(work.result())}
    finally:
        work.cancel()
