"""Counts replicas and shares a host's threads, from what one replica needs of Ray's resources."""

from collections.abc import Mapping

from qwen25_omni_neuron.errors import InputError

# Ray's names for the resources. It shows an actor its own GPUs alone, in CUDA_VISIBLE_DEVICES.
NEURON_CORES, GPU = "neuron_cores", "GPU"
_WHERE_TO_LOOK = {NEURON_CORES: "neuron-ls", GPU: "nvidia-smi and CUDA_VISIBLE_DEVICES"}

Needs = Mapping[str, int]  # one replica's devices, by resource. A `cpu` build needs none.
Resources = Mapping[str, float]  # those of a host, or of a cluster


def count_replicas(replicas: int | str, needs: Needs, cluster: Resources) -> int:
    """Resolves `auto` or a number. A number may exceed what the cluster has now, since it may grow."""
    if replicas != "auto":
        if not str(replicas).isdecimal() or int(replicas) < 1:
            raise InputError(f"replicas must be auto, or 1 or more, not {replicas!r}.", code="invalid_option")
        return int(replicas)
    if not needs:
        raise InputError("A cpu build has no chips to count. Give replicas a number.", code="invalid_option")
    check_room(1, needs, cluster)
    return min(_room(needs, cluster))


def check_room(replicas: int, needs: Needs, resources: Resources) -> None:
    """Refuses more replicas than there are devices for. Ray would wait for the rest without end."""
    for name, each in needs.items():
        if (found := int(resources.get(name, 0))) < replicas * each:
            fewer = f", or run at most {found // each}" if found >= each else ""
            raise InputError(
                f"Ray has {found} of the resource {name}, and {replicas} replica(s) need {replicas * each}. "
                f"Check {_WHERE_TO_LOOK[name]}{fewer}.",
                code="invalid_option",
            )


def share_of_threads(node: Resources, needs: Needs, replicas: int) -> int:
    """Divides a host's CPUs among the replicas that fit on it."""
    return max(1, int(node.get("CPU", 1)) // min([replicas, *_room(needs, node)]))


def _room(needs: Needs, resources: Resources) -> list[int]:
    """How many replicas each needed resource is enough for."""
    return [int(resources[name]) // each for name, each in needs.items()]
