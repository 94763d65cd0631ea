"""The rank processes of the `cpu` back end."""

import os
from contextlib import suppress

import torch
import torch.distributed as dist
from torch import Tensor

from qwen25_omni_neuron.backends.cpu.rank import CpuRank
from qwen25_omni_neuron.backends.ranks.worker import Place, fork_ranks
from qwen25_omni_neuron.layers.collectives import Collectives


def _joined_rank(place: Place) -> CpuRank:
    """A rank that is joined to the others by gloo on loopback."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    place.join("gloo")
    return CpuRank(place.rank, Collectives(place.size, _all_reduce, _all_gather))


def _all_reduce(tensor: Tensor) -> Tensor:
    """Sums on rank 0. gloo's ring takes many more hops, and adds in an order that depends on the shape."""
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
    # With more ranks than cores, a woken thread would preempt the one that holds the lock it needs.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    fork_ranks(_joined_rank)
