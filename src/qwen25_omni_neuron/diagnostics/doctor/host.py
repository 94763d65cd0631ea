"""Checks the environment, memory and disk. The limits are estimates for the 7B, and not measurements."""

import os
import re
import shutil
from pathlib import Path

import psutil
from huggingface_hub import constants

from qwen25_omni_neuron.backends.neuron import sdk
from qwen25_omni_neuron.backends.neuron.cores import CORES_IN_A_CHIP, parse_ids
from qwen25_omni_neuron.diagnostics.doctor import probes
from qwen25_omni_neuron.diagnostics.doctor.findings import Finding, Findings
from qwen25_omni_neuron.errors import InputError

# In GiB: less than the first is a problem, and less than the second a warning.
MEMORY = (16, 40)  # for the Thinker's shards, and for those plus one compiler
DISK = (1, 30)  # to write anything, and for the weights, which may be downloaded already


def environment() -> Findings:
    """Checks the Neuron and XLA environment variables."""
    settings = {name: value for name, value in sorted(os.environ.items()) if name.startswith("NEURON_RT_")}
    settings |= {
        name: os.environ[name]
        for name in ("NEURON_LOGICAL_NC_CONFIG", "XLA_USE_BF16", "XLA_DOWNCAST_BF16")
        if name in os.environ
    }
    faults = [fault for name, value in settings.items() if (fault := _fault(name, value))]
    shown = " ".join(f"{name}={value}" for name, value in settings.items())
    yield from faults or [Finding("environment", "ok", shown or "The defaults apply.")]


def _fault(name: str, value: str) -> Finding | None:
    setting, cure = f"{name}={value}", f"unset {name}"
    if name in ("NEURON_RT_VISIBLE_CORES", "NEURON_RT_NUM_CORES"):
        try:
            count = int(value) if name == "NEURON_RT_NUM_CORES" else len(parse_ids(value))
        except (InputError, ValueError):
            return Finding("environment", "problem", f"{setting} cannot be read.", cure)
        if count < CORES_IN_A_CHIP:
            return Finding("environment", "problem", f"{setting} gives too few cores for TP=4.", cure)
    if name == "NEURON_LOGICAL_NC_CONFIG" and value != "2":
        detail = f"{setting}, but --chips and the memory budget assume 2."
        return Finding("environment", "warning" if value == "1" else "problem", detail, cure)
    if name == sdk.NO_BARRIER and value not in ("", "0"):
        return Finding("environment", "problem", f"{setting} {sdk.NO_BARRIER_RISK}.", cure)
    if name.startswith("XLA_") and value not in ("", "0"):
        return Finding("environment", "problem", f"{setting} narrows what must stay float32.", cure)
    return None


def memory() -> Findings:
    """Checks the free memory, within the container's limit if there is one."""
    free = psutil.virtual_memory().available
    if (limit := probes.read("sys/fs/cgroup/memory.max") or "").isdigit():
        # The rest of what the container uses is the page cache, which gives way.
        used = re.search(r"^anon (\d+)", probes.read("sys/fs/cgroup/memory.stat") or "", re.MULTILINE)
        free = min(free, int(limit) - (int(used[1]) if used else 0))
    yield _room("memory", free, "", MEMORY, "Stop other work, or raise the container's limit.")


def disk() -> Findings:
    """Checks the free space in this folder and in the hub's cache."""
    cache = Path(constants.HF_HUB_CACHE).absolute()
    for check, folder, cure in (
        ("disk for graphs", Path.cwd(), "Make room, or compile into a folder on another disk."),
        ("disk for weights", cache, "Make room, or point HF_HOME at another disk."),
    ):
        try:
            existing = next(path for path in (folder, *folder.parents) if path.exists())
            yield _room(check, shutil.disk_usage(existing).free, f" at {folder}", DISK, cure)
        except OSError as error:
            yield Finding(check, "warning", f"{folder} cannot be read: {error.strerror}.", cure)


def _room(check: str, free: int, where: str, limits: tuple[int, int], cure: str) -> Finding:
    gib, (least, ample) = free / 2**30, limits
    detail = f"{gib:.1f} GiB free{where}"
    if gib >= ample:
        return Finding(check, "ok", detail)
    return Finding(check, "problem" if gib < least else "warning", f"{detail}. Allow {ample} GiB.", cure)
