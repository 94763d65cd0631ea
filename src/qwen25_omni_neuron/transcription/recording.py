"""A recording, decoded into a temporary file so that memory does not grow with its length."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np

from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.audio.reading import SAMPLE_RATE, TOKENS_A_SECOND, Losses, read_blocks
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder
from qwen25_omni_neuron.inputs.refusals import unusable
from qwen25_omni_neuron.inputs.sources.opening import using_tmpdir
from qwen25_omni_neuron.transcription.pieces import (
    SPARE_TOKENS,
    TEXT_TOKENS,
    Piece,
    find_pieces,
    split_at_pauses,
)
from qwen25_omni_neuron.transcription.task import Task

LONGEST_SECONDS, SHORTEST_SECONDS = 30, 2  # the bounds on a piece's maximum length
SUBTITLE_SECONDS = 6  # about two lines of speech
GAP_SECONDS, SUBTITLE_GAP_SECONDS = 4, 1  # a longer silence ends a piece
_SAMPLE_BYTES = 4


@dataclass(frozen=True)
class Recording:
    """What decoding found. The samples are in the file that it wrote."""

    task: Task
    pieces: list[Piece]
    duration: float  # seconds
    losses: Losses = field(default_factory=Losses)


def samples_of(piece: Piece, descriptor: int) -> np.ndarray:
    """Reads a piece from the open file that `decode` writes."""
    data = os.pread(descriptor, piece.count * _SAMPLE_BYTES, piece.first * _SAMPLE_BYTES)
    return np.frombuffer(data, np.float32)


def request_for(task: Task, piece: Piece, descriptor: int) -> tuple[list[dict[str, Any]], Options]:
    """Returns the messages and the options that transcribe a piece of that file."""
    return task.request(piece, samples_of(piece, descriptor))


@contextmanager
def sample_file() -> Iterator[IO[bytes]]:
    """Opens an anonymous temporary file for `decode` to write."""
    with using_tmpdir():
        file = tempfile.TemporaryFile()  # noqa: SIM115 (the block's own errors are not the folder's)
    with file:
        yield file


def decode(
    item: MediaItem,
    task: Task,
    builder: PromptBuilder,
    file: IO[bytes],
    on_written: Callable[[float, list[Piece]], None] = lambda _seconds, _pieces: None,
) -> Recording:
    """Writes the item's samples to `file`, a little at a time, and finds its pieces.

    After each write, `on_written` gets the seconds so far, and the pieces that have become ready.
    """
    fitting = longest_piece(task, builder)
    longest = min(fitting, SUBTITLE_SECONDS * SAMPLE_RATE) if task.subtitles else fitting
    gap = (SUBTITLE_GAP_SECONDS if task.subtitles else GAP_SECONDS) * SAMPLE_RATE
    if task.audio_track:
        item = replace(item, options={**item.options, "audio_track": task.audio_track})
    pieces: list[Piece] = []
    losses, count = Losses(), 0
    for samples in split_at_pauses(read_blocks(item, losses), LONGEST_SECONDS * SAMPLE_RATE):
        pieces += (found := list(find_pieces(samples, count, longest, gap)))
        count += len(samples)
        with using_tmpdir():
            file.write(samples.astype(np.float32).tobytes())
            file.flush()
            on_written(count / SAMPLE_RATE, found)
    if not count:
        raise unusable(item, "has no sound in it", "Give an audio file, such as a WAV or MP3")
    return Recording(task, pieces, count / SAMPLE_RATE, losses)


def longest_piece(task: Task, builder: PromptBuilder) -> int:
    """The most samples whose sound, instruction and transcript fit the context."""
    count = builder.count(task.messages(np.zeros(SAMPLE_RATE, np.float32)))
    text = count.prompt_tokens - TOKENS_A_SECOND
    seconds = (count.max_model_len - text - SPARE_TOKENS) // (TOKENS_A_SECOND + TEXT_TOKENS)
    if seconds < SHORTEST_SECONDS:
        raise InputError(
            f"The instruction and the prompt take {text:,} of {count.max_model_len:,} tokens, which leaves "
            "no room for sound. Shorten the prompt, or compile with a larger max_model_len.",
            code="context_length_exceeded",
            option="prompt",
        )
    return min(seconds, LONGEST_SECONDS) * SAMPLE_RATE
