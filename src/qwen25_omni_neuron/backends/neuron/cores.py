"""Chooses the NeuronCores. The SDK reads the choice once, from the environment."""

import os
import re
import sys
from collections.abc import MutableMapping
from functools import partial
from typing import TYPE_CHECKING

from qwen25_omni_neuron.errors import InputError

if TYPE_CHECKING:  # the protocol imports PyTorch, and `doctor` must run without it
    from qwen25_omni_neuron.backends.protocol import Chips

CORE_BYTES = 24 * 10**9  # the memory of a logical core of Trainium2 at LNC=2
CORES_IN_A_CHIP = 4  # logical cores, at LNC=2
FIRST_PORT = 62182  # plus the first core, as in vllm-neuron, so that the two never collide

_invalid = partial(InputError, code="invalid_option")


def parse_ids(text: str) -> list[int]:
    """Reads a list of ids such as "0", "2-3" or "2,3"."""
    ids: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,3})(?:-(\d{1,3}))?\s*", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise _invalid(f"{text!r} is not a list of ids. Write one like 0, 2-3 or 2,3.")
        ids.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(ids)


def claim_cores(world_size: int, chips: "Chips | None") -> str | None:
    """Sets the runtime's variables for this process. Returns a warning if `chips` is overruled."""
    imported = "torch_neuronx" in sys.modules or "neuronx_distributed" in sys.modules
    warning = choose_cores(world_size, chips, os.environ, imported)
    if visible := os.environ.get("NEURON_RT_VISIBLE_CORES"):
        os.environ.setdefault("NEURON_RT_ROOT_COMM_ID", f"localhost:{FIRST_PORT + parse_ids(visible)[0]}")
    return warning


def choose_cores(
    world_size: int, chips: "Chips | None", environment: MutableMapping[str, str], imported: bool = False
) -> str | None:
    """Names the cores in `environment`, unless the user has. Returns a warning if `chips` is overruled."""
    needed = -(-world_size // CORES_IN_A_CHIP)
    chosen = range(needed) if chips is None else chips
    ids = parse_ids(",".join(map(str, chosen)) if isinstance(chosen, list | tuple | range) else str(chosen))
    if ids != list(range(ids[0], ids[0] + needed)):
        raise _invalid(f"TP={world_size} needs {needed} consecutive chip(s), not {chips}.")
    wanted = [ids[0] * CORES_IN_A_CHIP + core for core in range(world_size)]
    if not (imported or "NEURON_RT_NUM_CORES" in environment or environment.get("NEURON_RT_VISIBLE_CORES")):
        environment["NEURON_RT_VISIBLE_CORES"] = f"{wanted[0]}-{wanted[-1]}"
    visible = environment.get("NEURON_RT_VISIBLE_CORES")
    cores = parse_ids(visible) if visible else None
    if cores is not None and len(cores) < world_size:
        raise _invalid(
            f"TP={world_size} needs {world_size} cores, but NEURON_RT_VISIBLE_CORES is {visible}. "
            "Unset it, and start a new process."
        )
    environment.setdefault("NEURON_LOGICAL_NC_CONFIG", "2")
    if chips is None or cores == wanted:
        return None
    cause = "the SDK is already imported" if imported else "your NEURON_RT_ settings win"
    return f"chips={chips} is not applied, because {cause}. NEURON_RT_VISIBLE_CORES is {visible or 'unset'}."
