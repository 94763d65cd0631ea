"""Splits a recording at its pauses, holding one piece at a time."""

from collections.abc import Iterable, Iterator

import numpy as np

from qwen25_omni_neuron.inputs.audio.reading import SAMPLE_RATE

_FRAME = SAMPLE_RATE // 100
_PAUSE_FRAMES = 30  # longer than the silence inside a word


def split_at_pauses(blocks: Iterable[np.ndarray], longest: int) -> Iterator[np.ndarray]:
    """Yields pieces of at most `longest` samples. Of several, each has at least a quarter of that."""
    held: list[np.ndarray] = []
    count = 0
    for block in blocks:
        held.append(block)
        count += len(block)
        # With this much in hand, no cut can leave a scrap at the end.
        while count >= longest + longest // 4:
            samples = np.concatenate(held)
            cut = _quietest(samples, longest // 2, longest)
            yield samples[:cut]
            held, count = [samples[cut:]], count - cut
    if count > longest:
        samples = np.concatenate(held)
        yield from np.split(samples, [_quietest(samples, longest // 2, count - longest // 4)])
    elif count:
        yield np.concatenate(held)


def _quietest(samples: np.ndarray, first: int, last: int) -> int:
    """The middle of the quietest stretch between two samples. Of equal ones, the latest."""
    frames = samples[first : last - (last - first) % _FRAME].reshape(-1, _FRAME)
    width = min(_PAUSE_FRAMES, len(frames))
    loudness = np.convolve(frames.var(axis=1), np.ones(width), "valid")
    start = len(loudness) - 1 - int(loudness[::-1].argmin())
    return first + start * _FRAME + width * _FRAME // 2
