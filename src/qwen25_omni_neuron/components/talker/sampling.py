"""Draws a speech code inside a graph, with no sort, argmax or cumulative sum.

Given the host's uniform number, it draws the code that the host's sampler would. Where it cannot be sure of
that, it returns `UNDECIDED`, and the host draws.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen25_omni_neuron.layers.attention import MASKED

TOP_K, TOP_P, REPETITION_PENALTY = 40, 0.8, 1.05  # the reference's
UNDECIDED = -1
CANDIDATES = 64  # more than TOP_K, because top-k keeps every code that ties with the last
GROUP_SIZES = (16, 4, 1)  # each round keeps the best groups: 8,448 scores become 1,024, 256 and 64
MARGIN = 1e-5  # of the total chance. The host may round a sum this near a boundary to its other side.
TEMPERATURES = (1e-20, 1e20)  # beyond these, float32 would overflow and the chances no longer change


def penalise(penalties: Tensor, drawn: Tensor) -> Tensor:
    """Adds the codes where the mask `drawn` is set to the penalised ones."""
    return torch.where(drawn, torch.full_like(penalties, REPETITION_PENALTY), penalties)


def sample(
    logits: Tensor, penalties: Tensor, draw: Tensor, temperature: Tensor, code_range: Tensor
) -> Tensor:
    """Returns a code for each row, as [batch, 1], which is also the shape of `draw` and `temperature`.

    `penalties` has each code's repetition penalty, or 0 to bar it. A temperature of 0 is greedy.
    """
    finite = logits.abs() < torch.full_like(logits, -MASKED)
    factors = torch.maximum(penalties, torch.ones_like(penalties))
    scores = torch.minimum(logits / factors, logits * factors)
    scores = torch.where(finite & _positive(penalties), scores, torch.full_like(scores, MASKED))
    codes = code_range.float().expand_as(scores)
    for size in GROUP_SIZES:
        if scores.shape[1] > CANDIDATES * size:
            scores, codes = _best_groups(scores, codes, size, code_range)

    gaps = scores - scores.amax(-1, keepdim=True)
    weights = (gaps / torch.maximum(temperature, torch.full_like(temperature, TEMPERATURES[0]))).exp()
    higher = _sum(torch.ones_like(scores)[:, None], scores[:, None] > scores[..., None])
    in_top_k = (higher < torch.full_like(higher, TOP_K)) & (scores > torch.full_like(scores, MASKED))
    weights = _only(weights, in_top_k)
    # If every candidate has a chance, ties may go on among the codes that were not kept.
    overflows = _positive(weights.amin(-1, keepdim=True))

    total, likelier = weights.sum(-1, keepdim=True), _sum(weights[:, None], _ahead(scores, codes))
    nucleus = _only(total * TOP_P, _positive(temperature))
    weights = _only(weights, (likelier < nucleus) | ~_positive(likelier))

    # The codes share the total in the order of their ids, and the draw falls into one's share.
    target = draw * weights.sum(-1, keepdim=True)
    starts = _sum(weights[:, None], codes[:, None] < codes[..., None])
    code = _only(codes + 1, _positive(weights) & (starts <= target)).amax(-1, keepdim=True) - 1
    close = _near(likelier, nucleus, total) | (_near(starts, target, total) & _positive(weights))
    unsure = overflows | _any(close) | _any(~finite)
    return torch.where(unsure, torch.full_like(code, UNDECIDED), code).int()


def _best_groups(scores: Tensor, codes: Tensor, size: int, code_range: Tensor) -> tuple[Tensor, Tensor]:
    """Keeps the groups with the highest maxima. They hold the best `CANDIDATES` scores."""
    if spare := -scores.shape[1] % size:
        scores, codes = F.pad(scores, (0, spare), value=MASKED), F.pad(codes, (0, spare))
    scores, codes = scores.unflatten(1, (-1, size)), codes.unflatten(1, (-1, size))
    maxima = scores.amax(-1)
    groups = code_range[: maxima.shape[1]].float()[None]
    ranks = _sum(torch.ones_like(maxima)[:, None], _ahead(maxima, groups))
    best = _sum(groups[:, None], ranks[:, None] == groups[:, :CANDIDATES, None])
    # Whole groups are selected, because a `gather` would move each value by itself.
    rows = torch.arange(len(best), dtype=torch.int32, device=best.device)[:, None]
    index = (best.int() + rows * maxima.shape[1]).flatten()
    scores, codes = (x.flatten(0, 1).index_select(0, index).view(len(best), -1) for x in (scores, codes))
    return scores, codes


def _ahead(scores: Tensor, ids: Tensor) -> Tensor:
    """Whether j ranks before i, at [batch, i, j]. Of equal scores, the lower id does."""
    ours, theirs = scores[..., None], scores[:, None]
    return (theirs > ours) | ((theirs == ours) & (ids[:, None] < ids[..., None]))


def _near(sums: Tensor, boundary: Tensor, total: Tensor) -> Tensor:
    return _positive(sums) & ((sums - boundary).abs() < total * MARGIN)


# These compare with tensors, because the tracer would make a Python number a float64.
def _positive(x: Tensor) -> Tensor:
    return x > torch.zeros_like(x)


def _only(x: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, x, torch.zeros_like(x))


def _sum(x: Tensor, mask: Tensor) -> Tensor:
    return _only(x, mask).sum(-1)


def _any(mask: Tensor) -> Tensor:
    return _positive(mask.float().amax(-1, keepdim=True))
