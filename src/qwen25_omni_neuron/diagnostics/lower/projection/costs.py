"""The time of one graph call on Trainium2, from a model fitted to published timings.

The timings are those of pull request 135 of aws-neuron/neuronx-distributed-inference: the 7B, on trn2.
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
    best: float
    worst: float


@dataclass(frozen=True)
class Work:
    """One call, on one core."""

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


def _thinker_prefill(tokens: int) -> Work:
    return Work(3.58e9, tokens * 3.469e9, collectives=57, collective_bytes=tokens * 0.803e6)


# Each published time, in seconds, beside the work that `lower` counts in our graph of that shape.
THINKER_STEP = (Work(3.566e9, 3.741e9, collectives=57, collective_bytes=1.411e6), 10.3e-3)
TALKER_STEPS = [
    (Work(0.6907e9, 0.741e9, collectives=49, collective_bytes=0.206e6), seconds)
    for seconds in (3.6e-3, 4.1e-3)
]
THINKER_PREFILLS = [
    (_thinker_prefill(tokens), seconds) for tokens, seconds in ((256, 27e-3), (512, 46e-3), (1024, 81e-3))
]
DIT_EVALUATION = (Work(0.76e9, float32_flops=764e9), 62.4e-3)  # 1,024 frames, all on one core

# A prefill's matmuls and its collectives' bytes both grow with its length, so no timing tells them apart.
# Each reading is one more equation: its weighted sum of the factors is zero.
_READINGS = (
    (0, 0, 0, 0, 1),  # the collectives' bytes are free
    (1, -1, 0, 0, 0),  # matmuls come as near their limit as memory does, and the bytes cost the rest
)


@cache
def fits() -> np.ndarray:
    """A row of factors for each way to read the timings. Each reproduces its own four exactly."""
    rows = []
    for talker, prefill, reading in product(TALKER_STEPS, THINKER_PREFILLS, _READINGS):
        timings = (THINKER_STEP, talker, prefill, DIT_EVALUATION)
        terms, seconds = [work.terms for work, _ in timings], [time for _, time in timings]
        rows.append(np.linalg.solve(np.array([*terms, reading]), np.array([*seconds, 0])))
    return np.array(rows)


def call_seconds(work: Work) -> Range:
    seconds = fits() @ work.terms
    return Range(float(seconds.min()), float(seconds.max()))
