"""What work costs on a trn2: assumptions for the host, and for the chip a fit to published timings.

The timings are those of pull request 135 of aws-neuron/neuronx-distributed-inference, for the 7B.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

CORES = 4  # of one chip, and the TP degree of the published timings
BYTES_A_SECOND = 2.9e12 / CORES
BFLOAT16_FLOPS = 667e12 / CORES
FLOAT32_FLOPS = 181e12 / CORES


class Range(NamedTuple):
    """A projected figure, in the best case and in the worst."""

    best: float
    worst: float


# For each second of speech: our vocoder in float32, from `bench` on two AMD EPYC cores (Zen 3).
VOCODER_CORE_SECONDS = 1.24
VOCODER_LAG_FRAMES = 34  # `Vocoder.reach`, at the real sizes
# A trn2 has 12 vCPUs for each chip. At best each is worth such a core; at worst two of them are.
HOST_CORES = Range(12, 6)
# Sampling, padding and copies. The source of the device's timings puts sampling at under 2 ms a step.
HOST_SECONDS_A_CALL = Range(0, 2e-3)


@dataclass(frozen=True)
class Work:
    """What one graph call moves and computes on one core."""

    bytes: float
    bfloat16_flops: float = 0
    float32_flops: float = 0
    collectives: int = 0
    collective_bytes: float = 0

    @property
    def terms(self) -> tuple[float, ...]:
        """Seconds at the chip's three limits, then the collectives. A fit has a factor for each."""
        return (
            self.bytes / BYTES_A_SECOND,
            self.bfloat16_flops / BFLOAT16_FLOPS,
            self.float32_flops / FLOAT32_FLOPS,
            self.collectives,
            self.collective_bytes,
        )


# Each published time, in seconds, beside the work that `lower` counts in our graph of that shape.
THINKER_STEP = (Work(3.566e9, 3.741e9, collectives=57, collective_bytes=1.411e6), 10.3e-3)
_TALKER_STEP = Work(0.6907e9, 0.741e9, collectives=49, collective_bytes=0.206e6)
TALKER_STEPS = ((_TALKER_STEP, 3.6e-3), (_TALKER_STEP, 4.1e-3))
THINKER_PREFILLS = {  # by length, n. Attention among the new tokens grows with its square.
    n: (Work(3.58e9, n * 3.469e9 + n**2 * 1.004e5, collectives=57, collective_bytes=n * 0.803e6), seconds)
    for n, seconds in ((256, 27e-3), (512, 46e-3), (1024, 81e-3))
}
DIT_EVALUATION = (Work(0.76e9, float32_flops=764e9), 62.4e-3)  # 1,024 frames, all on one core

# A prefill's matmuls and its collectives' bytes both grow with its length, so no timing tells them apart.
# Each assumption supplies the missing equation: its weighted sum of the factors is zero.
_ASSUMPTIONS = (
    (0, 0, 0, 0, 1),  # the collectives' bytes are free
    (1, -1, 0, 0, 0),  # matmuls come as near their limit as memory does, and the bytes cost the rest
)


@cache
def fits(prefill_lengths: tuple[int, ...]) -> np.ndarray:
    """Returns the factors of `Work.terms`: a row for each choice of Talker timing, prefill and assumption."""
    rows = []
    for talker, length, assumption in product(TALKER_STEPS, prefill_lengths, _ASSUMPTIONS):
        timings = (THINKER_STEP, talker, THINKER_PREFILLS[length], DIT_EVALUATION)
        terms, seconds = [work.terms for work, _ in timings], [time for _, time in timings]
        rows.append(np.linalg.solve(np.array([*terms, assumption]), np.array([*seconds, 0])))
    return np.array(rows)


def call_seconds(work: Work, prefill_lengths: tuple[int, ...] = tuple(THINKER_PREFILLS)) -> Range:
    """Projects one call's time on the device. Leave a length out to test the fit on its timing."""
    seconds = fits(prefill_lengths) @ work.terms
    return Range(float(seconds.min()), float(seconds.max()))
