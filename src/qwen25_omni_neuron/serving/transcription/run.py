"""Transcribes through the service: a media worker decodes, and the pieces share slots with other requests."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from qwen25_omni_neuron.engine.outputs import Reply, TextDelta
from qwen25_omni_neuron.inputs.access import Access
from qwen25_omni_neuron.inputs.messages.parsing import Item
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder
from qwen25_omni_neuron.inputs.sources.opening import using_tmpdir
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.serving.transcription.request import TranscriptionFields
from qwen25_omni_neuron.transcription.joining import StreamJoiner
from qwen25_omni_neuron.transcription.lanes import POLL_SECONDS, run_in_lanes
from qwen25_omni_neuron.transcription.pieces import Piece
from qwen25_omni_neuron.transcription.recording import Recording, decode
from qwen25_omni_neuron.transcription.task import Task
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
    async with _decoded(service, source, task) as (recording, descriptor):
        joiner, slots, begun = StreamJoiner(recording.pieces, on_text), service.info.slots, False

        async def attempt(piece: Piece) -> Reply:
            nonlocal begun
            async with service.stream(*recording.request(piece, descriptor), exact_speech=True) as events:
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

        replies = await run_in_lanes(recording.pieces, answer, slots, lambda: service.demand < slots)
    return Transcript(recording, replies)


@asynccontextmanager
async def _decoded(service: Service, source: bytes | str, task: Task) -> AsyncIterator[tuple[Recording, int]]:
    """Yields the recording and the descriptor of its samples, which are deleted when the block ends."""
    item = Item("audio", source, {}, "`file`", service.access)
    with service.preparing(), using_tmpdir(), tempfile.NamedTemporaryFile(prefix="qwen25-omni-") as file:
        recording = await service.decode([item], partial(_decode, item, task, Path(file.name)))
        descriptor = os.dup(file.fileno())  # the name goes now, so that a kill leaves nothing behind
    try:
        yield recording, descriptor
    finally:
        os.close(descriptor)


def _decode(item: Item, task: Task, path: Path, access: Access, builder: PromptBuilder) -> Recording:
    with using_tmpdir(), path.open("r+b") as file:
        return decode(replace(item, access=access), task, builder, file)
