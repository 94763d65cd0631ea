"""The variables through which the native SDK takes its settings."""

import hashlib
import os
import platform
from collections.abc import Mapping
from pathlib import Path

from qwen25_omni_neuron.backends.neuron import sdk
from qwen25_omni_neuron.backends.neuron.cores import CORES_IN_A_CHIP, choose_cores, parse_ids
from qwen25_omni_neuron.backends.protocol import CACHE, Chips
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.progress import Progress

FIXED = {
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # each rank imports the SDK itself, after the fork
    "TORCH_NEURONX_COMPILE_ONLY": "0",
    "TORCH_NEURONX_DYNAMO_DISABLE_CPU_AUTOCOPY": "1",
    "TORCH_NEURONX_METRICS_ENABLED": "1",  # or else no miss is counted
    "TORCH_NEURONX_NEFF_DISABLE_CACHE": "0",
    "TORCH_NEURONX_NEFF_CACHE_LOCK_TIMEOUT": "86400",  # one rank compiles, and the others wait for it
    "NEURON_COMPILE_SERVICE": "0",  # the compiler is then a rank's child, which is watched and ends with it
    "NEURON_NUMA_PIN": "0",  # it goes by LOCAL_RANK, so every replica would get the first chip's CPUs
    "TORCH_CACHING_PRECOMPILE": "0",  # it would move the traces out of the folder that is stored
}
# The user's own values win over these.
DEFAULTS = {
    "NEURON_RT_IO_RING_CACHE_SIZE": "32",  # or else a launch may build its transfers anew
    "NEURON_RT_XU_COMPUTE_MAX_QUEUED_REQUESTS": "32",  # the queue holds 8, and a picture takes 18 launches
    "NEURON_RT_XU_WORKER_ENABLE_LOW_LATENCY_COMPLETION": "0",  # its polling would take the vocoder's CPUs
    "TORCH_NEURONX_SEGMENT_ALLOCATOR_CONFIG": "kRoundupPower2Divisions=64",  # pads a weight by 2%, not 25%
}


def for_ranks(size: int, chips: Chips | None, progress: Progress) -> dict[str, str]:
    """The whole environment that the ranks start with. That of this process is left as it is."""
    variables = {name: value for name, value in os.environ.items() if name != "NEURON_RT_NUM_CORES"}
    variables.pop("TORCH_NEURONX_NEFF_CACHE_DIR", None)
    if variables.get(sdk.NO_BARRIER, "0") not in ("", "0"):
        raise InputError(f"{sdk.NO_BARRIER} {sdk.NO_BARRIER_RISK}. Unset it.", code="invalid_option")
    if variables.pop("NEURON_CC_FLAGS", None):
        progress.warn("NEURON_CC_FLAGS is ignored. Give such flags to `compile`, with --compiler-flags.")
    if warning := choose_cores(size, chips, variables):
        progress.warn(warning)
    cores = ",".join(map(str, parse_ids(variables["NEURON_RT_VISIBLE_CORES"])[:size]))
    return DEFAULTS | variables | FIXED | {"NEURON_RT_VISIBLE_CORES": cores, "PATH": sdk.path_with_scripts()}


def with_host_cores(variables: Mapping[str, str]) -> dict[str, str] | None:
    """The same cores by the host's numbers, where a container has only some chips and we chose the cores.

    AWS's pages disagree on whether a container counts its cores from 0.
    """
    chips = sorted(int(path.name.removeprefix("neuron")) for path in sdk.devices())
    of_host = [chip * CORES_IN_A_CHIP + core for chip in chips for core in range(CORES_IN_A_CHIP)]
    chosen = parse_ids(variables["NEURON_RT_VISIBLE_CORES"])
    if os.environ.get("NEURON_RT_VISIBLE_CORES") or chosen[-1] >= len(of_host):
        return None
    cores = [of_host[core] for core in chosen]
    return {**variables, "NEURON_RT_VISIBLE_CORES": ",".join(map(str, cores))} if cores != chosen else None


def for_compiling(workdir: Path) -> dict[str, str]:
    """The extra variables that make the ranks keep the traces and the compiler's output."""
    folders = {"TORCH_NEURONX_NEFF_CACHE_DIR": str(workdir / CACHE), "TORCH_NEURONX_DEBUG_DIR": str(workdir)}
    return folders | {
        "TORCH_NEURONX_PRESERVE_COMPILATION_ARTIFACTS": "1",
        "TORCHINDUCTOR_AUTOGRAD_CACHE": "1",
    }


def origin() -> dict[str, str]:
    """What may change a graph's cache key, but is no reason to refuse a build. It explains a miss."""
    package, source = Path(__file__).parents[2], hashlib.sha256()
    for folder in ("backends", "components", "layers"):
        source.update(b"".join(file.read_bytes() for file in sorted((package / folder).rglob("*.py"))))
    return {
        "the chip": os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE") or sdk.instance_family() or "unknown",
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "this package's source": source.hexdigest()[:12],
    }
