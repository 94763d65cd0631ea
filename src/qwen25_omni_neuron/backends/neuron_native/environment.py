"""The variables through which the native SDK takes its settings."""

import hashlib
import os
import platform
from pathlib import Path

from qwen25_omni_neuron.backends.neuron import sdk
from qwen25_omni_neuron.backends.neuron.cores import choose_cores, parse_ids
from qwen25_omni_neuron.backends.protocol import CACHE, Chips
from qwen25_omni_neuron.progress import Progress

FIXED = {
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # each rank imports the SDK itself, after the fork
    "TORCH_NEURONX_COMPILE_ONLY": "0",
    "TORCH_NEURONX_DYNAMO_DISABLE_CPU_AUTOCOPY": "1",
    "TORCH_NEURONX_METRICS_ENABLED": "1",  # or else no miss is counted
    "TORCH_NEURONX_NEFF_DISABLE_CACHE": "0",
    "TORCH_NEURONX_NEFF_CACHE_LOCK_TIMEOUT": "86400",  # one rank compiles, and the others wait for it
    "NEURON_COMPILE_SERVICE": "0",  # the compiler is then a rank's child, which is watched and ends with it
}


def for_ranks(size: int, chips: Chips | None, progress: Progress) -> dict[str, str]:
    """The whole environment that the ranks start with. That of this process is left as it is."""
    variables = {name: value for name, value in os.environ.items() if name != "NEURON_RT_NUM_CORES"}
    variables.pop("TORCH_NEURONX_NEFF_CACHE_DIR", None)
    if variables.pop("NEURON_CC_FLAGS", None):
        progress.warn("NEURON_CC_FLAGS is ignored. Give such flags to `compile`, with --compiler-flags.")
    if warning := choose_cores(size, chips, variables):
        progress.warn(warning)
    cores = ",".join(map(str, parse_ids(variables["NEURON_RT_VISIBLE_CORES"])[:size]))
    return variables | FIXED | {"NEURON_RT_VISIBLE_CORES": cores, "PATH": sdk.path_with_scripts()}


def for_compiling(workdir: Path) -> dict[str, str]:
    """What the ranks need besides, to keep the compiler's output."""
    folders = {"TORCH_NEURONX_NEFF_CACHE_DIR": str(workdir / CACHE), "TORCH_NEURONX_DEBUG_DIR": str(workdir)}
    return folders | {"TORCH_NEURONX_PRESERVE_COMPILATION_ARTIFACTS": "1"}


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
