"""Reduces each row's logits inside a graph, with no sort or argmax, to the few that log probabilities need.

The vocabulary is cut into groups. The groups with the highest maxima hold the likeliest tokens, so the graph
returns those groups and the next token's, and the host picks from them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen25_omni_neuron.components.buckets import MAX_ALTERNATIVES
from qwen25_omni_neuron.layers.attention import MASKED

GROUP = 32  # tokens


def group_count(vocab_size: int) -> int:
    """How many groups hold the vocabulary."""
    return -(-vocab_size // GROUP)


def reduce_logits(logits: Tensor, next_groups: Tensor, group_range: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Takes [rows, vocabulary] in float32, and the group of each row's next token as [rows, 1].

    Returns each row's log-sum-exp, the numbers of its groups, and their logits as [rows, groups, GROUP]. The
    next token's group is first, and the others follow from the best. Of equal ones, the lower is the better.
    """
    if spare := -logits.shape[1] % GROUP:
        logits = F.pad(logits, (0, spare), value=MASKED)
    grouped = logits.unflatten(1, (-1, GROUP))
    maxima, count = grouped.amax(-1), grouped.shape[1]
    highest = maxima.amax(-1, keepdim=True)
    totals = highest + (grouped - highest[..., None]).exp().sum(-1).sum(-1, keepdim=True).log()

    # A NaN equals nothing, which gives the last group, and never an index out of range.
    from_end = (count - 1 - group_range).float().expand_as(maxima)
    groups = [next_groups]
    for _ in range(min(MAX_ALTERNATIVES, count)):
        is_best = maxima == maxima.amax(-1, keepdim=True)
        best = torch.where(is_best, from_end, torch.zeros_like(maxima)).amax(-1, keepdim=True)
        maxima = torch.where(from_end == best, torch.full_like(maxima, MASKED), maxima)
        groups.append(count - 1 - best.int())
    numbers = torch.cat(groups, 1)
    rows = torch.arange(len(numbers), dtype=torch.int32, device=numbers.device)[:, None]
    chosen = grouped.flatten(0, 1).index_select(0, (numbers + rows * count).flatten())
    return totals, numbers, chosen.unflatten(0, numbers.shape)
