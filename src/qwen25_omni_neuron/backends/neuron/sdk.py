"""Finds the Neuron SDK, and tells it from the placeholders that PyPI has under the same names."""

import os
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from packaging.version import Version

from qwen25_omni_neuron.errors import EngineError, InputError

COMPILER = "neuronx-cc"
FIRST_REAL_VERSIONS = {COMPILER: "2", "torch-neuronx": "2", "neuronx-distributed": "0.2"}
INSTALL = (
    "Install SDK 2.31 with: pip install --extra-index-url \"$NEURON_INDEX\" '.[neuron]', "
    "where NEURON_INDEX is the pip index in AWS's Neuron setup guide."
)


def devices() -> list[Path]:
    return sorted(Path("/dev").glob("neuron[0-9]*"))


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def versions(*, compiling: bool) -> dict[str, str]:
    """Loading never runs the compiler, so whether it may be absent is left to NxD's import."""
    found = {}
    for package, first_real in FIRST_REAL_VERSIONS.items():
        version = installed_version(package)
        if version is not None and Version(version) >= Version(first_real):
            found[package] = version
        elif compiling or package != COMPILER:
            problem = f"{version} is PyPI's placeholder, not AWS's package" if version else "is not installed"
            raise InputError(
                f"{package} {problem}. {INSTALL} Without Trainium, compile with --backend cpu.",
                code="sdk_missing",
            )
    return found


def import_nxd() -> Any:
    os.environ.setdefault("NXD_LOG_LEVEL", "error")  # NxD logs to standard output, where results go
    try:
        return import_module("neuronx_distributed")
    except (ImportError, OSError, RuntimeError) as error:
        message = f"The Neuron SDK does not import ({error}). Run `qwen25-omni doctor`. {INSTALL}"
        raise EngineError(message, code="sdk_missing") from error
