"""Turns the cores that Ray hands a replica into whole chips. Ray counts cores and knows nothing of chips."""

from collections.abc import MutableMapping

from qwen25_omni_neuron.backends.neuron.cores import CORES_IN_A_CHIP, FIRST_PORT, parse_ids
from qwen25_omni_neuron.errors import EngineError


def cores_for(tensor_parallel_size: int) -> int:
    """Rounds a replica's ranks up to the cores of whole chips."""
    return -(-tensor_parallel_size // CORES_IN_A_CHIP) * CORES_IN_A_CHIP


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
    # Always set, because a port inherited from the node would be the same in every replica.
    environment["NEURON_RT_ROOT_COMM_ID"] = f"localhost:{FIRST_PORT + cores[0]}"
