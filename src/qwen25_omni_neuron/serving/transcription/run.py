"""Transcribes through the service: a media worker decodes, and the pieces share slots with other requests."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.outputs import Reply, TextDelta
from qwen25_omni_neuron.serving.fan_out import fan_out
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.serving.transcription.decoding import decoding
from qwen25_omni_neuron.serving.transcription.request import TranscriptionFields
from qwen25_omni_neuron.transcription.joining import StreamJoiner
from qwen25_omni_neuron.transcription.pieces import Piece
from qwen25_omni_neuron.transcription.recording import request_for
from qwen25_omni_neuron.transcription.transcript import Transcript


async def transcribe(
    service: Service,
    source: bytes | str,
    fields: TranscriptionFields,
    translate: bool = False,
    on_text: Callable[[str], None] = lambda _: None,
) -> Transcript:
    """Transcribes an upload, a path or a URL. `on_text` gets the text as it is written, in order."""
    service.check_model(fields.model)
    task = await asyncio.to_thread(fields.task, translate)  # the first language loads the tables of names
    async with decoding(service, source, task) as decoded:
        request_of = partial(request_for, task, descriptor=decoded.descriptor)
        replies = await transcribe_pieces(service, decoded.pieces, request_of, on_text, decoded.more_to_come)
        return Transcript(decoded.job.result(), replies)


async def transcribe_pieces(
    service: Service,
    pieces: Sequence[Piece],
    request_of: Callable[[Piece], tuple[Any, Options]],
    on_text: Callable[[str], None],
    more_to_come: Callable[[], bool] = lambda: False,
    *,
    waits: bool = False,
) -> dict[Piece, Reply]:
    """Transcribes the pieces concurrently. `fan_out` explains `waits` and `more_to_come`."""
    joiner = StreamJoiner(pieces, on_text)

    async def attempt(piece: Piece, admitted: Callable[[], None]) -> Reply:
        async with service.stream(*request_of(piece), exact_speech=True) as events:
            admitted()
            while isinstance(event := await anext(events), TextDelta):
                joiner.add(piece, event.text)
        assert isinstance(event, Reply)
        joiner.end(piece)
        return event

    return await fan_out(service, pieces, attempt, more_to_come, waits=waits)
