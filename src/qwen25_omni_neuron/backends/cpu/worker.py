"""The rank processes of the `cpu` back end."""

import os
import sys
from contextlib import suppress

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qwen25_omni_neuron.backends.cpu.primitives import tuned
from qwen25_omni_neuron.backends.protocol import GraphSpec, RankWeights
from qwen25_omni_neuron.backends.ranks.loading import load_rank
from qwen25_omni_neuron.backends.ranks.worker import Place, fork_ranks
from qwen25_omni_neuron.layers.collectives import Collectives


class CpuRank:
    """One rank's modules, joined to the other ranks by gloo on loopback."""

    def __init__(self, place: Place) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        place.join("gloo")
        self._place = place
        self._modules: dict[str, nn.Module] = {}

    def load(self, spec: GraphSpec, weights: RankWeights) -> None:
        """Reads this rank's share of a component."""
        place = self._place
        collectives = Collectives(place.size, _all_reduce, _all_gather)
        module = load_rank(spec, weights, place.rank, collectives, place.advance, swap=tuned)
        self._modules[spec.component] = module

    @torch.inference_mode()
    def call(self, component: str, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        """Runs a component. Only rank 0 returns its outputs."""
        outputs = self._modules[component](*inputs)
        return outputs if self._place.rank == 0 else None


def _all_reduce(tensor: Tensor) -> Tensor:
    """Through rank 0. gloo's ring takes many more hops, and adds in an order that depends on the shape."""
    tensor = tensor.contiguous()
    if dist.get_rank() == 0:
        others, part = range(1, dist.get_world_size()), torch.empty_like(tensor)
        for other in others:
            dist.recv(part, other)
            tensor += part
        for other in others:
            dist.send(tensor, other)
    else:
        dist.send(tensor, 0)
        dist.recv(tensor, 0)
    return tensor


def _all_gather(tensor: Tensor) -> Tensor:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return torch.cat(parts, -1)


if __name__ == "__main__":
    if sys.platform == "linux":
        # With more ranks than cores, a woken thread would preempt the one that holds the lock it needs.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    fork_ranks(CpuRank)
