"""How far an output is from the float32 reference, and how far it may be."""

from dataclasses import dataclass

import torch
from torch import Tensor

# Below what one rounding to bfloat16 costs (1.7e-3), so that a silent cast shows.
FLOAT32_LIMIT = 1e-3
# A correct bfloat16 build errs about as much as the reference does in bfloat16. This is the margin.
BFLOAT16_FACTOR = 3
NXDI_ATOL = 1e-5
NXDI_RTOL = {"top 5": 0.01, "top 50": 0.02, "top 1000": 0.03, "all": 0.05}
_TOP = {"top 5": 5, "top 50": 50, "top 1000": 1000, "all": None}


@dataclass(frozen=True)
class Check:
    """One measure of the error in one output of one case."""

    case: str
    output: str
    measure: str
    error: float
    reference_error: float | None  # the worst of the reference in bfloat16, over the component's cases

    @property
    def nxdi_limit(self) -> float | None:
        """The tolerance that AWS's NxDI library sets, if this is one of its measures."""
        return NXDI_RTOL.get(self.measure)

    @property
    def limit(self) -> float:
        """The largest error that passes: the fixed limit, or a multiple of the reference's own error."""
        return max(self.nxdi_limit or FLOAT32_LIMIT, BFLOAT16_FACTOR * (self.reference_error or 0))

    @property
    def passed(self) -> bool:
        """Whether the error is within the limit."""
        return self.error <= self.limit  # false for NaN


def errors(output: str, actual: Tensor, expected: Tensor) -> dict[str, float]:
    """Returns each measure of how far `actual` is from `expected`. Logits get NxDI's measures too."""
    actual, expected = actual.double(), expected.double()
    if output != "logits":
        return _distances(actual, expected)
    # A constant added to a row of logits changes no probability.
    distances = _distances(_centred(actual), _centred(expected))
    return distances | _nxdi_errors(actual, expected)


def _distances(actual: Tensor, expected: Tensor) -> dict[str, float]:
    """The RMS and the worst of the rows' errors, relative to a typical row's norm.

    That norm leaves out the mean, which is often a bias that would hide an error.
    """
    rows = (actual - expected).norm(dim=1) / _rms((expected - expected.mean()).norm(dim=1))
    return {"rms": float(_rms(rows)), "worst row": float(rows.max())}


def _nxdi_errors(actual: Tensor, expected: Tensor) -> dict[str, float]:
    """NxDI's measure: after removing a fitted shift, the top k's largest error over their largest logit."""
    slope = (_centred(actual) * _centred(expected)).sum(1) / _centred(expected).square().sum(1)
    shift = actual.mean(1) - slope * expected.mean(1)
    expected, order = expected.sort(dim=1, descending=True)
    gaps = ((actual.gather(1, order) - shift[:, None] - expected).abs() - NXDI_ATOL).clamp(min=0)
    return {
        name: float((gaps[:, :top].amax(1) / expected[:, :top].abs().amax(1)).max())
        for name, top in _TOP.items()
    }


def _centred(rows: Tensor) -> Tensor:
    return rows - rows.mean(1, keepdim=True)


def _rms(values: Tensor) -> Tensor:
    return torch.sqrt(values.square().mean())
