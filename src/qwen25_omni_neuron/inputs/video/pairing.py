"""Pairs the frames of a live video, which come at no steady rate, as a file's would be paired."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from qwen25_omni_neuron.inputs.video.sampling import FPS

TICK_MS = 1000 / FPS
PAIR_TICKS = 2  # the most between a pair's frames, so that one frame a second still makes pairs


class Pair(NamedTuple):
    """Two frames, by their indices. A frame with no partner is paired with itself."""

    tick: int
    first: int
    second: int


def pair_up(times_ms: Sequence[int]) -> list[Pair]:
    """Pairs frames by their times in the turn's sound. Of several frames in one tick, it takes the first.

    A later frame changes only the last pair, so the pairs before it keep their place in the cache.
    """
    # A camera that was already on was showing something when the sound began.
    origin = times_ms[0] if times_ms and times_ms[0] <= PAIR_TICKS * TICK_MS else 0
    pairs: list[Pair] = []
    for tick, indices in groupby(range(len(times_ms)), lambda at: round((times_ms[at] - origin) / TICK_MS)):
        index = next(indices)
        if pairs and pairs[-1].first == pairs[-1].second and tick - pairs[-1].tick <= PAIR_TICKS:
            pairs[-1] = pairs[-1]._replace(second=index)
        else:
            pairs.append(Pair(tick, index, index))
    return pairs


def thinned(pairs: list[Pair], most: int) -> list[Pair]:
    """Halves the rate until at most `most` pairs are left. Steps are coarse, as each costs a new prefill."""
    span = 1  # in ticks, of which only the first pair is kept
    while len(pairs) > max(1, most):
        span *= 2
        pairs = [pairs[0], *(pair for last, pair in pairwise(pairs) if pair.tick // span > last.tick // span)]
    return pairs[:most]
