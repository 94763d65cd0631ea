"""Turns the cores that Ray hands a replica into whole chips. Ray counts cores and knows nothing of chips."""

from collections.abc import Mapping, MutableMapping

from qwen25_omni_neuron.backends.neuron.cores import CORES_IN_A_CHIP, FIRST_PORT, parse_ids
from qwen25_omni_neuron.errors import EngineError, InputError


def cores_for(tensor_parallel_size: int) -> int:
    """Rounds a replica's ranks up to the cores of whole chips."""
    return -(-tensor_parallel_size // CORES_IN_A_CHIP) * CORES_IN_A_CHIP


def count_replicas(replicas: int | str, cores: int, resources: Mapping[str, float]) -> int:
    """Resolves `auto` or a number. `cores` is for one replica, and `resources` is the cluster's."""
    if replicas != "auto":
        if not str(replicas).isdecimal() or int(replicas) < 1:
            raise InputError(f"replicas must be auto, or 1 or more, not {replicas!r}.", code="invalid_option")
        return int(replicas)
    if not cores:
        raise InputError("A cpu build has no chips to count. Give replicas a number.", code="invalid_option")
    if count := int(resources.get("neuron_cores", 0)) // cores:
        return count
    raise InputError(
        f"Ray knows of fewer neuron_cores than the {cores} of one replica. Check neuron-ls, or give "
        "replicas a number.",
        code="invalid_option",
    )


def share_of_threads(node: Mapping[str, float], cores: int, replicas: int) -> int:
    """Divides a host's CPUs among its replicas. `node` has the host's resources."""
    neighbours = min(replicas, int(node["neuron_cores"]) // cores) if cores else replicas
    return max(1, int(node.get("CPU", 1)) // neighbours)


def own_chips(environment: MutableMapping[str, str], count: int) -> None:
    """Checks that Ray gave whole chips, and points the runtime at them. Call it before loading a model."""
    given = environment.get("NEURON_RT_VISIBLE_CORES", "")
    cores = parse_ids(given) if given else []
    if not cores or cores[0] % CORES_IN_A_CHIP or cores != list(range(cores[0], cores[0] + count)):
        raise EngineError(
            f"Ray gave this replica the cores {given or 'none'}, which are not {count} in a row from the "
            "start of a chip. Have every job on this cluster ask for neuron_cores in multiples of "
            f"{CORES_IN_A_CHIP}.",
            code="misaligned_cores",
        )
    environment["NEURON_RT_VISIBLE_CORES"] = f"{cores[0]}-{cores[-1]}"
    # Not a default: a port inherited from the node would be the same in every replica.
    environment["NEURON_RT_ROOT_COMM_ID"] = f"localhost:{FIRST_PORT + cores[0]}"
