"""A recording, decoded into a temporary file so that memory does not grow with its length."""

import math
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.access import Access
from qwen25_omni_neuron.inputs.audio.reading import SAMPLE_RATE, read_blocks
from qwen25_omni_neuron.inputs.messages.parsing import Item
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder
from qwen25_omni_neuron.inputs.refusals import unusable
from qwen25_omni_neuron.inputs.sources.opening import using_tmpdir
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.serving.transcription.pauses import split_at_pauses
from qwen25_omni_neuron.serving.transcription.request import TranscriptionFields

LONGEST_SECONDS, SHORTEST_SECONDS = 30, 2  # what the limit on a piece may be
SOUND_TOKENS = 25  # a second
TEXT_TOKENS, SPARE_TOKENS = 20, 16  # a second and a piece: several times what fast English needs
_SAMPLE_BYTES = 4


@dataclass(frozen=True)
class Piece:
    """A stretch of a recording that the model transcribes in one request."""

    first: int  # sample
    count: int

    @property
    def start(self) -> float:
        """Where it starts, in seconds."""
        return self.first / SAMPLE_RATE

    @property
    def end(self) -> float:
        """Where it ends, in seconds."""
        return (self.first + self.count) / SAMPLE_RATE

    @property
    def max_tokens(self) -> int:
        """The most tokens that its transcript may have."""
        return math.ceil(self.count * TEXT_TOKENS / SAMPLE_RATE) + SPARE_TOKENS


@dataclass(frozen=True)
class Recording:
    """Decoded sound in an open temporary file, and the pieces that it is split into."""

    pieces: list[Piece]
    warnings: list[str]  # about sound that could not be read
    descriptor: int

    def samples(self, piece: Piece) -> np.ndarray:
        """Reads one piece's sound."""
        data = os.pread(self.descriptor, piece.count * _SAMPLE_BYTES, piece.first * _SAMPLE_BYTES)
        return np.frombuffer(data, np.float32)


@asynccontextmanager
async def decoded(
    service: Service, source: bytes | str, fields: TranscriptionFields
) -> AsyncIterator[Recording]:
    """Decodes and splits a recording in a media worker. Its file is deleted when the block ends."""
    item = Item("audio", source, {}, "`file`", service.access)
    with service.preparing(), using_tmpdir(), tempfile.NamedTemporaryFile(prefix="qwen25-omni-") as file:
        pieces, warnings = await service.decode([item], partial(_decode, item, fields, Path(file.name)))
        descriptor = os.dup(file.fileno())  # the name goes now, so that a kill leaves nothing behind
    try:
        yield Recording(pieces, warnings, descriptor)
    finally:
        os.close(descriptor)


def _decode(
    item: Item, fields: TranscriptionFields, path: Path, access: Access, builder: PromptBuilder
) -> tuple[list[Piece], list[str]]:
    longest, pieces = _longest_piece(fields, builder), []
    warnings: list[str] = []
    with using_tmpdir(), path.open("r+b") as file:
        for samples in split_at_pauses(read_blocks(replace(item, access=access), warnings.append), longest):
            pieces.append(Piece(file.tell() // _SAMPLE_BYTES, len(samples)))
            file.write(samples.astype(np.float32).tobytes())
    if not pieces:
        raise unusable(item, "has no sound in it", "Give an audio file, such as a WAV or MP3")
    return pieces, warnings


def _longest_piece(fields: TranscriptionFields, builder: PromptBuilder) -> int:
    """The most samples whose sound, instruction and transcript fit the context."""
    count = builder.count(fields.messages(np.zeros(SAMPLE_RATE, np.float32)))
    text = count.prompt_tokens - SOUND_TOKENS
    seconds = (count.max_model_len - text - SPARE_TOKENS) // (SOUND_TOKENS + TEXT_TOKENS)
    if seconds < SHORTEST_SECONDS:
        raise InputError(
            f"The instruction and the prompt take {text:,} of {count.max_model_len:,} tokens, which leaves "
            "no room for sound. Shorten the prompt, or compile with a larger max_model_len.",
            code="context_length_exceeded",
            option="prompt",
        )
    return min(seconds, LONGEST_SECONDS) * SAMPLE_RATE
