"""The order in which a stream solves its speech. It follows from counts alone, never from the clock."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from qwen25_omni_neuron.components.dit.solver import EULER, RUNGE_KUTTA, SOLVERS, Solver

# The vocoder lags 34 frames behind its input. At first a listener cannot wait for that, so the gap is
# filled from provisional frames, at the price of some work done twice.
PREVIEWED_BLOCKS = 3

# `live` gives its listener all but the last few frames. It holds back more with each block, until the
# look-ahead and the vocoder's lag are covered.
FIRST_LAG_FRAMES, LAG_GROWTH_FRAMES = 8, 4
EULER_BLOCKS_AFTER_TEXT = 1  # they come quickly, which buys the time to change solver
RESOLVED_BLOCKS = 2  # Euler leaves no left context at Runge-Kutta's times, and the DiT sees this far back
BLOCKS_IN_HAND = 3  # after the change, tiles grow as those of a stream that has come this far


@dataclass(frozen=True)
class Chunk:
    """Blocks that a stream solves together, once all their codes are there."""

    solver: Solver
    start: int
    end: int
    lag: int | None  # the frames at its end that the listener must wait for. None: no preview is made.

    def unfinished(self, look_ahead_frames: int) -> int:
        """The frames at its end that the next chunk replaces."""
        return look_ahead_frames if self.lag is None else min(self.lag, look_ahead_frames)


def chunks(
    quality: str, sizes: Sequence[int], look_ahead: int, block_size: int, text_covers: Callable[[int], bool]
) -> Iterator[Chunk]:
    """Yields a stream's chunks without end. Ask for the next only once the last chunk's codes exist.

    `text_covers(blocks)` says whether the text lasted through that many blocks.
    """
    if quality == "live":
        finished = yield from _live_opening(look_ahead, text_covers)
        for start, end in _growing(finished, BLOCKS_IN_HAND, sizes, look_ahead):
            yield Chunk(RUNGE_KUTTA, start, end, None)
    for start, end in _growing(0, 0, sizes, look_ahead):
        previewed = end - look_ahead <= PREVIEWED_BLOCKS
        yield Chunk(SOLVERS[quality], start, end, look_ahead * block_size if previewed else None)


def _live_opening(look_ahead: int, text_covers: Callable[[int], bool]) -> Generator[Chunk, None, int]:
    """A block at a time with Euler while the Thinker takes the device, then the change to Runge-Kutta."""
    lags, end = count(FIRST_LAG_FRAMES, LAG_GROWTH_FRAMES), 0
    while text_covers(end - EULER_BLOCKS_AFTER_TEXT):
        yield Chunk(EULER, max(0, end - look_ahead), end + 1, next(lags))
        end += 1
    yield Chunk(RUNGE_KUTTA, max(0, end - look_ahead - RESOLVED_BLOCKS), end + 1, next(lags))
    return max(0, end + 1 - look_ahead)


def _growing(start: int, in_hand: int, sizes: Sequence[int], look_ahead: int) -> Iterator[tuple[int, int]]:
    """Tiles that roughly double. None adds more speech than has gone before, so each is made in time."""
    while True:
        size = max((size for size in sizes if size - look_ahead <= in_hand), default=min(sizes))
        yield start, start + size
        start, in_hand = start + size - look_ahead, in_hand + size - look_ahead
