"""The test cases that `verify` runs."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from qwen25_omni_neuron.backends.protocol import GraphCall

Outputs = dict[str, Tensor]  # by name, each [rows, width]


@dataclass(frozen=True)
class Case:
    """One input, with a function that runs it through the reference and one that runs it through ours."""

    name: str  # its bucket, where it has one
    reference: Callable[[Any], Outputs]  # given the transformers module
    ours: Callable[[Any], Outputs]  # given the runner
    caveat: str | None = None
    # Given the runner, returns a call that is safe to repeat: it reads nothing that a repeated call writes.
    repeatable: Callable[[Any], GraphCall] | None = None


def pinned(runner: Any, **buckets: Any) -> Any:
    """Returns a copy of the runner that has only these buckets, so that a case must use them."""
    narrowed = copy.copy(runner)
    vars(narrowed).update(buckets)
    return narrowed
