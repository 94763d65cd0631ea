"""The solver that carries noise to a mel, along the velocity that the DiT gives."""

from collections.abc import Callable

import torch
from torch import Tensor

from qwen25_omni_neuron.components.calls import Steps

STEPS = 9
TIMES = 3 * STEPS + 1  # a step also evaluates at its two thirds

# Takes an index into `times()` and the state.
Velocity = Callable[[int, Tensor], Steps[Tensor]]
Solver = Callable[[Velocity, Tensor], Steps[Tensor]]


def _grid() -> Tensor:
    """1 - cos(pi/2 t), which is denser near the noise, rounded as the reference rounds it."""
    even = torch.linspace(0, 1, STEPS + 1)
    return even - (torch.cos(torch.pi / 2 * even) - 1 + even)


def times() -> Tensor:
    """Every time at which a solver evaluates the DiT, from 0 (noise) to 1 (speech)."""
    grid = _grid()
    thirds = grid[:-1, None] + grid.diff()[:, None] * torch.tensor([0, 1 / 3, 2 / 3])
    return torch.cat([thirds.flatten(), grid[-1:]])


def runge_kutta(velocity: Velocity, state: Tensor) -> Steps[Tensor]:
    """The reference's 3/8 rule: 36 evaluations."""
    for step, size in enumerate(_grid().diff().tolist()):
        k1 = yield from velocity(3 * step, state)
        k2 = yield from velocity(3 * step + 1, state + size * k1 / 3)
        k3 = yield from velocity(3 * step + 2, state + size * (k2 - k1 / 3))
        k4 = yield from velocity(3 * step + 3, state + size * (k1 - k2 + k3))
        state = state + (k1 + 3 * (k2 + k3) + k4) * size / 8
    return state


def euler(velocity: Velocity, state: Tensor) -> Steps[Tensor]:
    """9 evaluations on the same grid, as in Qwen's low-memory mode."""
    for step, size in enumerate(_grid().diff().tolist()):
        state = state + size * (yield from velocity(3 * step, state))
    return state


SOLVERS: dict[str, Solver] = {"high": runge_kutta, "fast": euler}  # by `speech_quality`
