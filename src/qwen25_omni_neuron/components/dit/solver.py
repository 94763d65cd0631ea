"""The solvers that carry noise to a mel, along the velocity that the DiT gives."""

from dataclasses import dataclass

import torch
from torch import Tensor

SOLVER_STEPS = 9
TIMES = 3 * SOLVER_STEPS + 1  # a step also evaluates at its two thirds
MOST_EVALUATIONS = 4 * SOLVER_STEPS  # of any solver


@dataclass(frozen=True, eq=False)
class SolverStep:
    """A few evaluations that one call can make, as a Butcher tableau.

    Row i of `weights` sums the velocities up to i. Added to the step's first state, that gives the state
    of the next evaluation. The last row gives the step's whole change.
    """

    times: tuple[int, ...]  # indexes into `times()`
    weights: Tensor


Solver = tuple[SolverStep, ...]


def _grid() -> Tensor:
    """1 - cos(pi/2 t), which is denser near the noise, rounded as the reference rounds it."""
    even = torch.linspace(0, 1, SOLVER_STEPS + 1)
    return even - (torch.cos(torch.pi / 2 * even) - 1 + even)


def times() -> Tensor:
    """Every time at which a solver evaluates the DiT, from 0 (noise) to 1 (speech)."""
    grid = _grid()
    thirds = grid[:-1, None] + grid.diff()[:, None] * torch.tensor([0, 1 / 3, 2 / 3])
    return torch.cat([thirds.flatten(), grid[-1:]])


def evaluation(time: int) -> SolverStep:
    """The step whose change is the velocity itself."""
    return SolverStep((time,), torch.ones(1, 1))


_THREE_EIGHTHS = torch.tensor(
    [[1 / 3, 0, 0, 0], [-1 / 3, 1, 0, 0], [1, -1, 1, 0], [1 / 8, 3 / 8, 3 / 8, 1 / 8]]
)

# The reference's 3/8 rule: 36 evaluations.
RUNGE_KUTTA: Solver = tuple(
    SolverStep(tuple(range(3 * index, 3 * index + 4)), size * _THREE_EIGHTHS)
    for index, size in enumerate(_grid().diff())
)
# 9 evaluations on the same grid, as in Qwen's low-memory mode, taken three at a time.
EULER: Solver = tuple(
    SolverStep(tuple(range(9 * index, 9 * index + 9, 3)), sizes.expand(3, 3).tril())
    for index, sizes in enumerate(_grid().diff().split(3))
)

# By `speech_quality`. `live` differs from `high` only in a stream, where `schedule` adds its quick start.
SOLVERS = {"high": RUNGE_KUTTA, "fast": EULER, "live": RUNGE_KUTTA}
