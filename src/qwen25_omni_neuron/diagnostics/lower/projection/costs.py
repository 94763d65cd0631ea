"""The cost model of a trn2: the chip's part is fitted to published timings, and the rest is assumed.

docs/projection.md gives the source of each timing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

CORES = 4  # of one chip
NARROW_WIDTH = 1280  # a network up to this wide has the matmul rate of ViT-L, and not that of the Thinker


class Range(NamedTuple):
    """A projected figure, in the best case and in the worst."""

    best: float
    worst: float

    def shown(self, scale: float = 1, digits: int = 0) -> str:
        """Formats the range as "best-worst", or as one number if both ends round alike."""
        return "-".join(dict.fromkeys(f"{value * scale:.{digits}f}" for value in self))


# The published timings use the optimisations of AWS's inference library, and our graphs do not.
SLOWDOWN = Range(1.0, 1.2)
# A trn2 has 12 vCPUs for each chip. Each is worth a core at best, and half at worst. The engine keeps one.
HOST_CORES = Range(11, 5)
# For each second of speech. float32 was measured on a Xeon and an EPYC. bfloat16 is assumed, and needs AMX.
VOCODER_CORE_SECONDS = {"float32": Range(1.05, 1.24), "bfloat16": Range(0.35, 0.75)}
# The part of a vocoder call that more threads do not speed up.
VOCODER_SERIAL_SHARE = Range(0.0, 0.1)
# For the host to make a spoken turn's log-mel features and its prompt. The best are an AMD EPYC's (Zen 5).
TURN_INPUT_SECONDS = Range(12e-3, 20e-3)
VIDEO_TURN_INPUT_SECONDS = Range(24e-3, 60e-3)


@dataclass(frozen=True)
class Workload:
    """What one graph call moves and computes on one core."""

    bytes: float
    layers: int  # each counts as often as it runs
    wide_flops: float = 0  # in bfloat16
    narrow_flops: float = 0
    float32_flops: float = 0
    collectives: int = 0
    collective_bytes: float = 0
    uploaded: float = 0  # bytes
    downloaded: float = 0


class PublishedTiming(NamedTuple):
    """A published time, with the work of that call. It includes the host's time, and so its sampling."""

    work: Workload
    seconds: float


def _step(
    layers: int, width: int, mlp: int, heads: int, kv_heads: int, vocabulary: int, cores: int
) -> Workload:
    """Counts a decoder's step from its sizes, with heads of 128 and a cache of 2,048."""
    matrices = (layers * width * (2 * 128 * (heads + kv_heads) + 3 * mlp) + width * vocabulary) / cores
    cached, attention = (layers * 2 * 2048 * 128 * count / cores for count in (kv_heads, heads))
    collectives, sent = (2 * layers + 1, 8 * layers * width + 2 * vocabulary) if cores > 1 else (0, 0)
    flops = 2 * (matrices + attention)
    return Workload(2 * (matrices + cached), layers, flops, collectives=collectives, collective_bytes=sent)


def _prefill(tokens: int) -> Workload:
    """The 7B's Thinker. Attention among the new tokens grows with their square."""
    flops = tokens * 3.469e9 + tokens**2 * 1.004e5
    return Workload(3.58e9, 28, flops, collectives=57, collective_bytes=tokens * 0.803e6)


_TALKER = Workload(0.6906e9, 24, narrow_flops=0.741e9, collectives=49, collective_bytes=0.189e6)
_QWEN3, _VOXTRAL = (28, 2048, 6144, 16, 8, 151936), (30, 3072, 8192, 32, 8, 131072)
STEP_TIMINGS = {
    "Thinker step": PublishedTiming(_step(28, 3584, 18944, 28, 4, 152064, CORES), 10.3e-3),
    "Talker step": PublishedTiming(_TALKER, 3.85e-3),  # published as 3.6 to 4.1 ms
    "Qwen3-1.7B step": PublishedTiming(_step(*_QWEN3, CORES), 4.9e-3),
    "Voxtral-Mini-3B step": PublishedTiming(_step(*_VOXTRAL, CORES), 6.5e-3),
    "Ministral-3-3B step": PublishedTiming(_step(26, 3072, 9216, 32, 8, 131072, CORES), 7.5e-3),
    "Mistral-7B-v0.3 step": PublishedTiming(_step(32, 4096, 14336, 32, 8, 32768, CORES), 10.3e-3),
    "Qwen3-1.7B step, TP=1": PublishedTiming(_step(*_QWEN3, 1), 9.0e-3),
    "Voxtral-Mini-3B step, TP=1": PublishedTiming(_step(*_VOXTRAL, 1), 15.2e-3),
}
PREFILL_TIMINGS = {
    f"Thinker prefill of {tokens:,}": PublishedTiming(_prefill(tokens), seconds)
    for tokens, seconds in ((256, 27e-3), (512, 46e-3), (1024, 81e-3))
}
DIT = PublishedTiming(Workload(0.76e9, 22, float32_flops=764e9), 62.4e-3)  # 1,024 frames on one core
VIT = PublishedTiming(Workload(0.604e9, 24, narrow_flops=380e9), 11.6e-3)  # ViT-L, 576 tokens on one core

TERMS = (
    "calls",
    "layers",
    "bytes",
    "wide_flops",
    "narrow_flops",
    "float32_flops",
    "collectives",
    "collective_bytes",
)
# No timing can separate the two hypotheses of each pair, so a range spans the fits of all four combinations.
_FIXED_COSTS = ({"layers": 1.0}, {"calls": 1.0})  # for each call, or for each layer
_PREFILL_COSTS = (
    {"collective_bytes": 1.0},  # a prefill's time is all in its matmuls
    {"bytes": 2.9e12, "wide_flops": -667e12},  # matmuls come as near the chip's limit as memory does
)


def _terms(work: Workload) -> list[float]:
    return [1, *(getattr(work, name) for name in TERMS[1:])]


@cache
def fits(left_out: str | None = None) -> np.ndarray:
    """Returns the seconds for a unit of each of `TERMS`, with a row for each combination of hypotheses."""
    timings = [
        *(each for name, each in (STEP_TIMINGS | PREFILL_TIMINGS).items() if name != left_out),
        DIT,
        VIT,
    ]
    return np.array([_fit(timings, reading) for reading in product(_FIXED_COSTS, _PREFILL_COSTS)])


def _fit(timings: Sequence[PublishedTiming], reading: Sequence[dict[str, float]]) -> np.ndarray:
    """Least squares on relative errors. Each part of `reading` is a sum of factors that must be zero."""
    terms = np.array([np.divide(_terms(work), seconds) for work, seconds in timings])
    scale = terms.max(axis=0)
    zeros = np.array([[weights.get(name, 0) for name in TERMS] for weights in reading]) / scale
    free = np.linalg.svd(zeros / np.abs(zeros).max(axis=1, keepdims=True))[2][len(zeros) :].T
    return free @ np.linalg.lstsq(terms / scale @ free, np.ones(len(terms)), rcond=None)[0] / scale


def fitted_seconds(work: Workload, left_out: str | None = None, *, launched: bool = True) -> Range:
    """The time of this work in AWS's own library. `left_out` omits a timing, to test the fit on it.

    With `launched=False`, the fixed cost of a call is not counted.
    """
    seconds = fits(left_out) @ [launched, *_terms(work)[1:]]
    return Range(float(seconds.min()), float(seconds.max()))
