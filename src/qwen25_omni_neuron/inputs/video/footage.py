"""A video before any frames are chosen from it."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from qwen25_omni_neuron.inputs.image.sizes import Size

FPS = 2.0  # Qwen's rate of sampling
FASTEST_CLOCK = 240.0


@dataclass(frozen=True)
class Clock:
    """Even ticks over a video. At a steady frame rate, each tick is a frame."""

    ticks: int
    rate: float
    times: Sequence[float] = ()  # when each frame appears, where the rate varies

    def frame_at(self, tick: int) -> int:
        return bisect_right(self.times, (tick + 0.5) / self.rate) - 1 if self.times else tick


@dataclass(frozen=True)
class Footage:
    clock: Clock
    size: Size  # upright
    read: Callable[[Sequence[int]], Iterator[Tensor]]  # ascending frame numbers to [3, height, width] uint8
    listed: bool = False  # the user chose the frames
    has_sound: bool = False
    warnings: tuple[str, ...] = ()


def clock_of(times: np.ndarray, last_seconds: float, stated_rate: float) -> Clock:
    """`times` rise from 0, and the last frame stays for `last_seconds`."""
    count = len(times)
    for rate in (stated_rate, round((count - 1) / times[-1], 6) if count > 1 else FPS):
        if rate and np.abs(times * rate - np.arange(count)).max() < 0.5 and last_seconds * rate < 2:
            return Clock(count, float(rate))
    # A screen capture holds a frame while nothing moves, so its short gaps show the rate of recording.
    gap = float(np.quantile(np.diff(times), 0.1, method="lower")) if count > 1 else last_seconds
    rate = min(max(round(1 / gap, 3), FPS), FASTEST_CLOCK)
    return Clock(max(1, round((times[-1] + (last_seconds or gap)) * rate)), rate, times.tolist())
