"""Convolution with fewer multiplications, after Toom, Cook and Winograd.

A convolution multiplies two polynomials, and their product is fixed by its values at a few points. So a
tile of rows gives `decode @ ((spread @ taps) * (encode @ rows))`. Only the `*` mixes channels, and it
takes two or three matrix products for each output row, where the direct sum takes one for each tap.
"""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Further real points would lose precision. The rest are conjugate pairs on the unit circle, which lose
# next to none but cost three products for two points.
_REAL_POINTS = (0, np.inf, 1, -1, 2, -2, 0.5, -0.5)
_MOST_POINTS = 24
# A filter's weights grow by products / taps. The widest hold most of the model, and so may grow least.
_WIDEST = 512 * 512
_GROWTH, _GROWTH_OF_WIDEST = 3, 2


def cheapest_points(outputs: int, inputs: int, taps: int) -> int | None:
    """The tile, in input rows, that takes the fewest multiplications. None where the direct sum does."""

    def cost(points: int) -> float:
        rows = points - taps + 1
        return _products(points) * (inputs * outputs + points * inputs + rows * outputs) / rows

    growth = _GROWTH_OF_WIDEST if inputs * outputs >= _WIDEST else _GROWTH
    sizes = [n for n in range(4, _MOST_POINTS + 1, 2) if n > taps and _products(n) <= growth * taps]
    return min((n for n in sizes if cost(n) < taps * inputs * outputs), key=cost, default=None)


@cache
def transforms(points: int, taps: int) -> tuple[Tensor, ...]:
    """Returns encode [products, rows in], spread [products, taps] and decode [rows out, products]."""
    rows = points - taps + 1
    spread, decode = _evaluation(points, taps), _evaluation(points, rows).T
    # Output row i must take tap j from input row i + j, which leaves one choice of `encode`.
    terms = np.einsum("ip,pj->ijp", decode, spread).reshape(rows * taps, -1)
    wanted = np.eye(points)[np.add.outer(range(rows), range(taps)).ravel()]
    encode = np.linalg.lstsq(terms, wanted, rcond=None)[0]
    return tuple(torch.from_numpy(m.astype(np.float32, order="C")) for m in (encode, spread, decode))


def _products(points: int) -> int:
    return points + _pairs(points)


def _pairs(points: int) -> int:
    return max(points - len(_REAL_POINTS), 0) // 2


def _evaluation(points: int, coefficients: int) -> NDArray[np.float64]:
    """[products, coefficients]: a polynomial's values at the points, each up to a factor."""
    powers = np.arange(coefficients)
    real = [x**powers if abs(x) <= 1 else (1 / x) ** powers[::-1] for x in _REAL_POINTS[:points]]
    # A complex value is held as its projections on three axes, 60 degrees apart.
    angles = np.linspace(0, np.pi, _pairs(points) + 2)[1:-1]
    projections = [np.cos(angle * powers + axis * np.pi / 3) for angle in angles for axis in range(3)]
    return np.array(real + projections, dtype=np.float64)
