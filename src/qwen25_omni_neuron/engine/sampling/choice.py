"""Draws a token under temperature, top-k, top-p and min-p, exactly and without sorting the vocabulary.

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
ONE_THREAD = 32_000  # PyTorch gives longer work to its threads, which may be waiting for a core

Draw = Callable[[], float]  # uniform in [0, 1)


def choose(
    scores: np.ndarray, temperature: float, top_k: int, top_p: float, draw: Draw, min_p: float = 0
) -> int:
    """Returns an index into the float32 `scores`. Among few candidates, it takes exactly one draw."""
    coldness = min(max(1 / temperature, 1e-30), 1e30)  # past these no chance changes, and float32 overflows
    if top_p * len(scores) < 1:  # the likeliest token alone has more than that
        draw()
        return int(scores.argmax())
    if min_p:
        kept = scores >= float(scores.max()) + math.log(min_p) / coldness
        (ids,) = kept.nonzero()
        if top_p < 1:  # it comes before min-p, so it is a share of all that top-k leaves
            weights = _weights(scores, coldness)
            if 0 < top_k < len(scores):
                weights *= scores >= _nth_highest(scores, top_k)
            top_p = min(1, top_p * _block_sums(weights).sum() / _block_sums(weights.take(ids)).sum())
        return int(ids[choose(scores.take(ids), temperature, top_k, top_p, draw)])
    if 0 < top_k < len(scores):
        kept = scores >= _nth_highest(scores, top_k)
        if np.count_nonzero(kept) > max(FEW, len(scores) // 3):  # too many to be worth picking out
            weights = _weights(scores, coldness)
            return _among_many(scores, np.multiply(weights, kept, out=weights), top_p, draw)
        (ids,) = kept.nonzero()
        return int(ids[choose(scores.take(ids), temperature, 0, top_p, draw)])
    if len(scores) <= FEW:
        return _among_few(scores, coldness, top_p, draw)
    return _among_many(scores, _weights(scores, coldness), top_p, draw)


def likeliest(scores: np.ndarray, count: int) -> list[int]:
    """Returns the indices of the highest scores, from the first."""
    if not count:
        return []
    last = _nth_highest(scores, min(count, len(scores)))
    ids = np.concatenate([(scores > last).nonzero()[0], (scores == last).nonzero()[0][:count]])
    return ids[(-scores[ids]).argsort(kind="stable")[:count]].tolist()


def log_total(scores: np.ndarray) -> float:
    """Returns the log-sum-exp, which is subtracted from a logit to give a log probability."""
    return float(scores.max()) + math.log(_block_sums(_weights(scores, 1)).sum())


def _nth_highest(scores: np.ndarray, rank: int) -> float:
    if len(scores) > 16 * FEW:
        # A sample gives a floor: a score that many tokens share, or else one that is a little too low.
        # Ties on it go no further, because `partition` is ten times slower among many equal values.
        sample, expected = np.sort(scores[::STRIDE]), rank // STRIDE
        floor = sample[-min(len(sample), expected + 1)]
        if np.count_nonzero(sample == floor) < len(sample) // 50:
            floor = sample[-min(len(sample), expected + 3 * math.isqrt(expected) + 6)]
        count = np.count_nonzero(above := scores > floor)
        if count < rank <= np.count_nonzero(scores >= floor):
            return floor
        if rank <= count <= len(scores) // 3:
            scores = scores.take(above.nonzero()[0])
    return np.partition(scores, -rank)[-rank]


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
    return _in_nucleus(scores, weights, sums, top_p * sums.sum(), draw)


def _in_nucleus(scores: np.ndarray, weights: np.ndarray, sums: np.ndarray, nucleus: float, draw: Draw) -> int:
    """Draws, and draws again among the likelier tokens for as long as those alone weigh `nucleus` or more.

    All of the nucleus is always among the tokens that are left, so its tokens keep their proportions.
    """

    def among(kept: np.ndarray) -> int | None:
        """Goes on with these tokens alone, or returns None if the nucleus reaches past them."""
        (ids,) = kept.nonzero()
        if len(ids) and (fewer := _block_sums(theirs := weights.take(ids))).sum() >= nucleus:
            return int(ids[_in_nucleus(scores.take(ids), theirs, fewer, nucleus, draw)])
        return None

    # Where most draws would be refused, it first tries to drop most of what lies outside the nucleus.
    if len(scores) > FEW and nucleus < 0.4 * (total := sums.sum()):
        index = among(_likelier(scores, _token_above(0.95 * (total - nucleus), scores, weights)))
        if index is not None:
            return index
    while True:
        index = _draw(weights, sums, draw())
        likelier = _likelier(scores, index)
        if np.count_nonzero(likelier) <= len(scores) // 12:  # so few are worth picking out
            return index if (other := among(likelier)) is None else other
        weights *= likelier
        if not (sums := _block_sums(weights)).sum() >= nucleus:
            return index


def _likelier(scores: np.ndarray, index: int) -> np.ndarray:
    likelier = scores > scores[index]
    np.greater_equal(scores[:index], scores[index], out=likelier[:index])
    return likelier


def _token_above(weight: float, scores: np.ndarray, weights: np.ndarray) -> int:
    """Guesses, from a sample, the token below which the less likely ones have this much weight."""
    rank = np.sort(weights[::STRIDE])[:-1].cumsum().searchsorted(weight / STRIDE)
    ranked = np.sort(sample := scores[::STRIDE])
    (ties,) = (sample == ranked[rank]).nonzero()
    return int(ties[ranked.searchsorted(ranked[rank]) - rank - 1]) * STRIDE


def _weights(scores: np.ndarray, coldness: float) -> np.ndarray:
    weights, highest = np.empty_like(scores), scores.max()
    factor = np.float32(coldness * math.log2(math.e))
    with np.errstate(over="ignore"):
        for start in range(0, len(scores), ONE_THREAD):
            part = np.subtract(
                scores[start : start + ONE_THREAD], highest, out=weights[start : start + ONE_THREAD]
            )
            part *= factor
            torch.from_numpy(part).clamp_(min=LOWEST_POWER).exp2_()  # three times as fast as NumPy's exp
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
