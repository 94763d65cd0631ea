"""Transcribes through the service: a media worker decodes, and the pieces share slots with other requests."""

import asyncio
from collections.abc import Callable

from qwen25_omni_neuron.engine.outputs import Reply, TextDelta
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.serving.transcription.decoding import decoding
from qwen25_omni_neuron.serving.transcription.request import TranscriptionFields
from qwen25_omni_neuron.transcription.joining import StreamJoiner
from qwen25_omni_neuron.transcription.lanes import POLL_SECONDS, run_in_lanes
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
        joiner, slots, begun = StreamJoiner(decoded.pieces, on_text), service.info.slots, False

        async def attempt(piece: Piece) -> Reply:
            nonlocal begun
            request = request_for(task, piece, decoded.descriptor)
            async with service.stream(*request, exact_speech=True) as events:
                begun = True
                while isinstance(event := await anext(events), TextDelta):
                    joiner.add(piece, event.text)
            assert isinstance(event, Reply)
            joiner.end(piece)
            return event

        async def answer(piece: Piece) -> Reply:
            while True:
                try:
                    return await attempt(piece)
                except HttpError as error:
                    if error.status != 429 or not begun:  # a busy spell must not cost the work so far
                        raise
                await asyncio.sleep(POLL_SECONDS)

        replies = await run_in_lanes(
            decoded.pieces, answer, slots, lambda: service.demand < slots, decoded.more_to_come
        )
        return Transcript(decoded.job.result(), replies)
