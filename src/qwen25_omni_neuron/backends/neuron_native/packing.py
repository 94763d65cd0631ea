"""Joins a call's inputs into one tensor for each dtype, because each upload has a cost of its own."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import Inputs


def packed(specs: Inputs, arguments: Sequence[Tensor]) -> list[Tensor]:
    """Joins a bucket's arguments by dtype. A constant, which is never uploaded, stays separate."""
    groups = [[arguments[at] for at in group] for group in _groups(specs)]
    return [torch.cat([x.flatten() for x in group]) if len(group) > 1 else group[0] for group in groups]


def unpacked(specs: Inputs, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Cuts the original arguments out of `packed` tensors. It is traced as part of a program."""
    arguments: dict[int, Tensor] = {}
    for group, tensor in zip(_groups(specs), tensors, strict=True):
        end = 0
        for at in group:
            start, end = end, end + math.prod(specs[at].shape)
            arguments[at] = tensor[start:end].view(specs[at].shape) if len(group) > 1 else tensor
    return tuple(arguments[at] for at in range(len(specs)))


def uploads(specs: Inputs) -> int:
    """How many tensors a call uploads."""
    return sum(not specs[group[0]].is_range for group in _groups(specs))


def _groups(specs: Inputs) -> list[list[int]]:
    groups: dict[object, list[int]] = {}
    for at, each in enumerate(specs):
        groups.setdefault(at if each.is_range else each.dtype, []).append(at)
    return list(groups.values())
