"""Builds one rank's module and fills it, a tensor at a time."""

from collections.abc import Callable

import torch
from torch import nn

from qwen25_omni_neuron.backends.protocol import GraphSpec, RankWeights, checked_weights
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.layers.collectives import Collectives
from qwen25_omni_neuron.progress import Advance, ignore


def load_rank(
    spec: GraphSpec,
    weights: RankWeights,
    rank: int,
    collectives: Collectives,
    advance: Advance = ignore,
    *,
    swap: Callable[[nn.Module, bool], nn.Module],
    device: str = "cpu",
) -> nn.Module:
    """Returns one rank's module with its weights on `device`, and each primitive passed through `swap`.

    Tensors are cast, sliced and zeroed on the host, because a NeuronCore would compile each such operation.
    """
    module = spec.build(collectives)
    for path in [path for path, child in module.named_modules() if not list(child.parameters())]:
        module.set_submodule(path, swap(module.get_submodule(path), spec.uniform_rows))
    for name, tensor in checked_weights(module, weights(Shard(rank, collectives.size))):
        path, _, leaf = name.rpartition(".")
        owner = module.get_submodule(path)
        setattr(owner, leaf, nn.Parameter(tensor.to(device), requires_grad=False))
        # Swapped as soon as it is whole, so that no more than one layer is in memory twice.
        if path and not any(parameter.is_meta for parameter in owner.parameters()):
            module.set_submodule(path, swap(owner, spec.uniform_rows))
        del tensor, owner
        advance()
    for child in module.modules():
        for name, state in child.named_buffers(recurse=False):
            setattr(child, name, torch.zeros_like(state, device="cpu").to(device))
    return module
