"""The `neuron` process group, over gloo on loopback, and the collectives of compiled graphs."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch_neuronx import runtime
from torch_neuronx.bench import refusal


def register():
    dist.Backend.register_backend("neuron", _create_group, extended_api=True, devices=["neuron"])


def _create_group(group, _):
    if runtime.world_size is None:
        runtime.start(group.group_rank, group.group_size)
    elif not group.global_ranks_in_group and group.group_size != runtime.world_size:
        raise refusal(f"a second world size: {group.group_size} after {runtime.world_size}")
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(days=1)  # a stalled peer hangs the rest, whatever the caller's timeout
    return dist.ProcessGroupGloo(group.store, group.group_rank, group.group_size, options)


def exchange(tensor, group_name, combine):
    """Rank 0 applies `combine` to the list of every rank's tensor, and all get the result."""
    gloo = dist.distributed_c10d._resolve_process_group(group_name)._get_backend(torch.device("neuron"))
    tensor, others = tensor.contiguous(), range(1, gloo.size())
    if gloo.rank() != 0:
        gloo.send([tensor], 0, 0).wait()
        result = combine([tensor] * gloo.size())  # only for its shape
        gloo.recv([result], 0, 0).wait()
        return result
    parts = [tensor, *(torch.empty_like(tensor) for _ in others)]
    for other in others:
        gloo.recv([parts[other]], other, 0).wait()
    result = combine(parts)
    for other in others:
        gloo.send([result], other, 0).wait()
    return result


def _all_reduce(tensor, operation, group_name):
    if operation != "sum":
        raise NotImplementedError(f"the double only sums, and cannot reduce with {operation}")
    return exchange(tensor, group_name, sum)


def _all_gather(tensor, size, group_name):
    return exchange(tensor, group_name, torch.cat)


# The SDK also compiles reduce-scatter and all-to-all, which the double has not needed.
COLLECTIVES = {
    "_c10d_functional.all_reduce.default": _all_reduce,
    "_c10d_functional.all_gather_into_tensor.default": _all_gather,
    "_c10d_functional.wait_tensor.default": lambda tensor: tensor,
}
