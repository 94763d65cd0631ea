"""Devices, their driver, and who is using their cores."""

import json
import os
from dataclasses import dataclass
from typing import Any

from qwen25_omni_neuron.backends.neuron import sdk
from qwen25_omni_neuron.backends.neuron.cores import CORES_IN_A_CHIP, parse_ids
from qwen25_omni_neuron.diagnostics.doctor import probes, releases
from qwen25_omni_neuron.diagnostics.doctor.findings import Finding, Findings
from qwen25_omni_neuron.errors import InputError

TRAINIUM2_BYTES = 96 << 30


@dataclass(frozen=True)
class _Chip:
    number: int
    memory: int | None
    users: list[str]


def devices() -> Findings:
    """Checks that there are Neuron devices, and that this user can open them."""
    found = sdk.devices()
    if not found:
        cure = (
            "Use a trn2 instance, and give a container --device /dev/neuron0. "
            "Without Trainium, compile with --backend cpu. "
            "--backend cuda needs an NVIDIA GPU and its driver, and in a container --gpus all."
        )
        yield Finding("devices", "problem", "There is no /dev/neuron*.", cure)
    elif closed := [str(path) for path in found if not os.access(path, os.R_OK | os.W_OK)]:
        cure = "Give this user read and write access."
        yield Finding("devices", "problem", f"This user cannot open {', '.join(closed)}.", cure)
    else:
        yield Finding("devices", "ok", f"{len(found)} found")


def driver() -> Findings:
    """Checks that the kernel module is loaded, and new enough."""
    release = releases.expected()
    cure = f"On the host, install aws-neuronx-dkms {release.driver} or later, and reboot."
    if version := probes.driver_version():
        yield release.judge("driver", version, release.driver, cure)
    elif sdk.devices():
        yield Finding("driver", "warning", "Its version cannot be read here.", "Run doctor on the host.")
    else:
        yield Finding("driver", "problem", "The neuron kernel module is not loaded.", cure)


def cores() -> Findings:
    """Checks that the chips are Trainium2, and that the one a run would take is free."""
    if not sdk.devices():
        return
    if probes.find("neuron-ls") is None:
        yield Finding("cores", "warning", "Unknown: there is no neuron-ls.", "Install aws-neuronx-tools.")
    elif not (chips := _chips(probes.ask("neuron-ls", "--json-output"))):
        detail = "Unknown: neuron-ls failed, or its answer was not understood."
        yield Finding("cores", "warning", detail, "Run neuron-ls, and look for a chip without a process.")
    elif small := [chip.memory for chip in chips if chip.memory and chip.memory < 0.9 * TRAINIUM2_BYTES]:
        detail = f"A chip has {small[0] >> 30} GiB, so it is no Trainium2."
        yield Finding("cores", "problem", detail, "Use a trn2 instance.")
    else:
        yield _free_cores(chips)


def _free_cores(chips: list[_Chip]) -> Finding:
    free = [chip.number for chip in chips if not chip.users]
    detail = f"{len(free) * CORES_IN_A_CHIP} of {len(chips) * CORES_IN_A_CHIP} are on free chips."
    for chip in chips:
        if chip.users:
            detail += f" Chip {chip.number} is used by {', '.join(chip.users)}."
    if not free:
        return Finding("cores", "problem", detail, "Stop a process that holds a chip.")
    if chosen := _chosen_chips():
        if chosen <= set(free):
            return Finding("cores", "ok", detail)
        cure = f"NEURON_RT_VISIBLE_CORES names a busy or absent chip. Unset it, and pass --chips {free[0]}."
        return Finding("cores", "problem", detail, cure)
    if chips[0].users:
        return Finding("cores", "warning", detail, f"Pass --chips {free[0]}, as the default is the first.")
    return Finding("cores", "ok", detail)


def _chosen_chips() -> set[int]:
    try:
        return {core // CORES_IN_A_CHIP for core in parse_ids(os.environ["NEURON_RT_VISIBLE_CORES"])}
    except (KeyError, InputError):  # the check of the environment names a bad value
        return set()


def _chips(answer: str | None) -> list[_Chip]:
    """Parses neuron-ls's JSON: a list of devices, as AWS documents, or an object that holds such a list."""
    try:
        listed = json.loads(answer or "")
        if isinstance(listed, dict):
            listed = next((value for value in listed.values() if isinstance(value, list)), [])
        return [_chip(entry) for entry in listed]
    except (ValueError, TypeError, KeyError, AttributeError):
        return []


def _chip(entry: dict[str, Any]) -> _Chip:
    memory = entry.get("memory_size")
    users = [f"process {process['pid']}" for process in entry["neuron_processes"] or []]
    return _Chip(int(entry["neuron_device"]), memory if isinstance(memory, int) else None, users)
