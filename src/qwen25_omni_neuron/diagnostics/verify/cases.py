"""One input, as the reference runs it and as we do."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Outputs = dict[str, Tensor]  # by name, each [rows, width]


@dataclass(frozen=True)
class Case:
    name: str  # its bucket, where it has one
    reference: Callable[[Any], Outputs]  # given the transformers module
    ours: Callable[[Any], Outputs]  # given the runner
    caveat: str | None = None


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def pinned(runner: Any, **buckets: Any) -> Any:
    """The same runner and graph with one bucket to choose from, so that a case must use it."""
    narrowed = copy.copy(runner)
    vars(narrowed).update(buckets)
    return narrowed
