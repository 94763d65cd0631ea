"""Draws a token under temperature, top-k and top-p, exactly and without sorting the vocabulary.

Top-k keeps every token that ties with the last. For top-p, the lower id of two equal scores is the likelier.
"""

import math
from collections.abc import Callable

import numpy as np
import torch

FEW = 1024  # so few candidates are quicker to sort
BLOCK = 256  # a draw finds its block by the blocks' sums, and then its token in the block
STRIDE = 61  # a threshold is guessed from one score in this many
LOWEST_POWER = -100  # of 2. Far lower weights are subnormal, which is slow, and no draw can tell them from 0.
ONE_THREAD = 30_000  # PyTorch gives longer work to its threads, which may be waiting for a core

Draw = Callable[[], float]  # uniform in [0, 1)


def choose(scores: np.ndarray, temperature: float, top_k: int, top_p: float, draw: Draw) -> int:
    """Returns an index into the float32 `scores`. Among few candidates, it takes exactly one draw."""
    coldness = min(max(1 / temperature, 1e-30), 1e30)  # past these no chance changes, and float32 overflows
    if not 0 < top_k < len(scores):
        return _among(scores, coldness, top_p, draw)
    ids = _about_the_top(scores, top_k)
    if ids is None or len(ids) < top_k:
        return _among_the_top(scores, coldness, top_k, top_p, draw)
    return int(ids[_among_the_top(scores.take(ids), coldness, top_k, top_p, draw)])


def _about_the_top(scores: np.ndarray, count: int) -> np.ndarray | None:
    """The indexes of the scores above a guessed threshold, which are nearly always `count` or a few more.

    It returns None where they would be too many to be worth picking out.
    """
    sample, rank = scores[::STRIDE], count // STRIDE
    rank += 4 * math.isqrt(rank) + 6
    if rank > len(sample) // 3:
        return None
    return np.flatnonzero(scores >= np.partition(sample, -rank)[-rank])


def _among_the_top(scores: np.ndarray, coldness: float, top_k: int, top_p: float, draw: Draw) -> int:
    kept = scores >= np.partition(scores, -top_k)[-top_k]
    if np.count_nonzero(kept) > FEW:
        return _among_many(scores, _weights(scores, coldness) * kept, top_p, draw)
    (ids,) = kept.nonzero()
    return int(ids[_among_few(scores.take(ids), coldness, top_p, draw)])


def _among(scores: np.ndarray, coldness: float, top_p: float, draw: Draw) -> int:
    if len(scores) <= FEW:
        return _among_few(scores, coldness, top_p, draw)
    return _among_many(scores, _weights(scores, coldness), top_p, draw)


def _among_few(scores: np.ndarray, coldness: float, top_p: float, draw: Draw) -> int:
    order = (-scores).argsort(kind="stable")
    weights = np.exp((scores.astype(np.float64) - float(scores[order[0]])) * coldness)
    if top_p < 1:
        sums = weights.take(order).cumsum()
        weights[order[sums.searchsorted(top_p * sums[-1]) + 1 :]] = 0
    return _locate(weights, draw())[0]


def _among_many(scores: np.ndarray, weights: np.ndarray, top_p: float, draw: Draw) -> int:
    sums = _block_sums(weights)
    if top_p == 1:
        return _draw(weights, sums, draw())
    nucleus = top_p * sums.sum()
    # The likeliest tenth of the tokens has at least a tenth of the weight, and so on.
    ids = _about_the_top(scores, int(top_p * len(scores)))
    if ids is not None and (top_sums := _block_sums(top := weights.take(ids))).sum() >= nucleus:
        return int(ids[_in_nucleus(scores.take(ids), top, top_sums, nucleus, draw)])
    return _in_nucleus(scores, weights, sums, nucleus, draw)


def _in_nucleus(scores: np.ndarray, weights: np.ndarray, sums: np.ndarray, nucleus: float, draw: Draw) -> int:
    """Draws, and draws again among the likelier tokens for as long as those alone weigh `nucleus` or more.

    All of the nucleus is always among the tokens that are left, so its tokens keep their proportions.
    """
    while True:
        index = _draw(weights, sums, draw())
        likelier = scores > scores[index]
        np.greater_equal(scores[:index], scores[index], out=likelier[:index])
        if (count := np.count_nonzero(likelier)) == 0:
            return index
        if count < len(scores) // 8:
            (ids,) = likelier.nonzero()
            if (sums := _block_sums(weights := weights.take(ids))).sum() < nucleus:
                return index
            return int(ids[_in_nucleus(scores.take(ids), weights, sums, nucleus, draw)])
        weights *= likelier
        if not (sums := _block_sums(weights)).sum() >= nucleus:
            return index


def _weights(scores: np.ndarray, coldness: float) -> np.ndarray:
    weights = scores - scores.max()
    for part in torch.from_numpy(weights).split(ONE_THREAD):  # its exp2 is thrice as fast as NumPy's exp
        part.mul_(coldness * math.log2(math.e)).clamp_(min=LOWEST_POWER).exp2_()
        torch.threshold_(part, 2.0**LOWEST_POWER, 0)
    return weights


def _block_sums(weights: np.ndarray) -> np.ndarray:
    whole = len(weights) // BLOCK * BLOCK
    sums = np.empty(whole // BLOCK + 1)
    sums[:-1], sums[-1] = np.einsum("ij->i", weights[:whole].reshape(-1, BLOCK)), weights[whole:].sum()
    return sums


def _draw(weights: np.ndarray, block_sums: np.ndarray, fraction: float) -> int:
    block, rest = _locate(block_sums, fraction)
    return block * BLOCK + _locate(weights[block * BLOCK :][:BLOCK], rest)[0]


def _locate(weights: np.ndarray, fraction: float) -> tuple[int, float]:
    """The index whose share of the total holds `fraction` of it, and how far into that share it lies."""
    sums = weights.cumsum(dtype=np.float64)
    target = min(fraction * sums[-1], math.nextafter(sums[-1], 0))
    index = int(sums.searchsorted(target, side="right"))
    return index, max(0, 1 - (sums[index] - target) / weights[index])
