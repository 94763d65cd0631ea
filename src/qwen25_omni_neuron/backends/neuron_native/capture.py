"""What `torch.compile` is given: a rank's module, in regions, with functional collectives."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qwen25_omni_neuron.backends.neuron_native.regions import in_regions
from qwen25_omni_neuron.backends.protocol import GraphSpec
from qwen25_omni_neuron.backends.pytorch.rank import Function
from qwen25_omni_neuron.layers.collectives import Collectives


def captured(module: nn.Module, spec: GraphSpec, backend: str | Callable[..., Any] = "neuron") -> Function:
    """Returns a loaded module's `forward`, compiled. Each bucket is traced at its first call."""
    buckets = {tuple(each.shape for each in inputs): name for name, inputs in spec.buckets.items()}
    forwards: dict[str, Function] = {}

    @cache
    def compiled(source: str) -> Function:
        scope: dict[str, Any] = {"torch": torch}
        # The compiler cache's key covers file names, so this one is the same wherever we are installed.
        exec(compile(source, "<region>", "exec"), scope)
        options: dict[str, Any] = {"fallback_execution": False}
        return torch.compile(scope["region"], backend=backend, fullgraph=True, dynamic=False, options=options)

    @torch.no_grad()
    def forward(*inputs: Tensor) -> tuple[Tensor, ...]:
        bucket = buckets[tuple(tensor.shape for tensor in inputs)]
        if bucket not in forwards:
            forwards[bucket] = in_regions(module, inputs, spec.region_layers.get(bucket), compiled)
        return forwards[bucket](*inputs)

    return forward


def functional_collectives(size: int) -> Collectives:
    """Collectives that compile, over all the ranks of the default process group."""
    if size == 1:
        return Collectives()
    # The operators themselves, because their Python wrappers act differently in a dry run.
    c10d, group = torch.ops._c10d_functional, dist.group.WORLD
    assert group is not None

    def all_reduce(part: Tensor) -> Tensor:
        return c10d.wait_tensor(c10d.all_reduce(part.contiguous(), "sum", group.group_name))

    def all_gather(part: Tensor) -> Tensor:
        parts = c10d.wait_tensor(c10d.all_gather_into_tensor(part.contiguous(), size, group.group_name))
        return torch.cat(parts.chunk(size), -1)

    return Collectives(size, all_reduce, all_gather)
