"""Cuts a recording at its pauses into the pieces that the model hears, and leaves out its silences."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from qwen25_omni_neuron.inputs.audio.reading import SAMPLE_RATE
from qwen25_omni_neuron.transcription.silence import FRAME, sounding_frames

TEXT_TOKENS, SPARE_TOKENS = 20, 16  # per second, and per piece: several times what fast English needs
SHORTEST_CUT = SAMPLE_RATE // 2  # room for a word
_STEP = SAMPLE_RATE // 100
_PAUSE_STEPS = 30  # longer than the silence inside a word
_AS_QUIET, _DIP = 2, 10  # ratios of power


@dataclass(frozen=True)
class Piece:
    """A stretch of a recording that the model transcribes in one request."""

    first: int  # sample
    count: int
    lead: int = 0  # samples of silence at its start
    trail: int = 0  # and at its end

    @property
    def start(self) -> float:
        """Where its sound starts, in seconds."""
        return (self.first + self.lead) / SAMPLE_RATE

    @property
    def end(self) -> float:
        """Where its sound ends, in seconds."""
        return (self.first + self.count - self.trail) / SAMPLE_RATE

    @property
    def max_tokens(self) -> int:
        """The most tokens that its transcript may have."""
        return math.ceil(self.count * TEXT_TOKENS / SAMPLE_RATE) + SPARE_TOKENS


def find_pieces(samples: np.ndarray, offset: int, longest: int, gap: int) -> Iterator[Piece]:
    """Yields the pieces that have sound, of samples that start at `offset` in their recording.

    None has more than `longest` samples, or spans a silence of more than `gap`.
    """
    sounding = np.repeat(sounding_frames(samples), FRAME)[: len(samples)]
    margin = gap // 4  # a word can begin or end too softly to be found
    for start, end in _runs(sounding, gap):
        first = max(0, start - margin)
        for count in map(len, split_at_pauses([samples[first : end + margin]], longest)):
            if (heard := sounding[first : first + count]).any():
                yield Piece(offset + first, count, int(heard.argmax()), int(heard[::-1].argmax()))
            first += count


def _runs(sounding: np.ndarray, gap: int) -> list[tuple[int, int]]:
    """Where each stretch of sound starts and ends. A silence of up to `gap` ends none."""
    places = np.flatnonzero(sounding)
    runs = np.split(places, np.flatnonzero(np.diff(places) > gap + 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


def split_at_pauses(blocks: Iterable[np.ndarray], longest: int) -> Iterator[np.ndarray]:
    """Yields pieces of at most `longest` samples. Of several, none is shorter than `SHORTEST_CUT`."""
    held: list[np.ndarray] = []
    count = 0
    for block in chain(blocks, [None]):
        if block is not None:
            held.append(block)
            count += len(block)
        # Until the end, hold back enough that no cut leaves a last piece under SHORTEST_CUT.
        while count > longest + (0 if block is None else SHORTEST_CUT):
            samples = np.concatenate(held) if len(held) > 1 else held[0]
            cut = _best_pause(samples, SHORTEST_CUT, min(longest, count - SHORTEST_CUT))
            yield samples[:cut]
            held, count = [samples[cut:]], count - cut
    if count:
        yield np.concatenate(held)


def _best_pause(samples: np.ndarray, first: int, last: int) -> int:
    """The middle of the quietest stretch between two samples, or of a later one that is about as quiet."""
    frames = samples[first : last - (last - first) % _STEP].reshape(-1, _STEP)
    width = min(_PAUSE_STEPS, len(frames))
    loudness = np.convolve(frames.var(axis=1), np.ones(width), "valid")
    # A long piece gives the model more context. So only a real pause, after sound, ends a short one, and the
    # last stretch that is about as quiet as any wins.
    is_pause = _DIP * loudness < np.maximum.accumulate(np.maximum(loudness, samples[:first].var()))
    loudness[~is_pause & (np.arange(len(loudness)) < len(loudness) // 2)] = np.inf
    end = int(np.flatnonzero(loudness <= _AS_QUIET * loudness.min())[-1])
    start = end - int(loudness[max(0, end - width) : end + 1][::-1].argmin())
    return first + start * _STEP + width * _STEP // 2
