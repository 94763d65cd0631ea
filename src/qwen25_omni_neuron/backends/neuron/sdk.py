"""Finds and imports the Neuron SDK, and says what is wrong with an installation that cannot work."""

import os
import sysconfig
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from qwen25_omni_neuron.errors import EngineError, InputError

COMPILER = "neuronx-cc"
# PyPI has placeholders under the same names, with lower versions.
FIRST_REAL_VERSIONS = {COMPILER: "2", "torch-neuronx": "2", "neuronx-distributed": "0.2"}
PIP_INSTALL = "pip install --extra-index-url https://pip.repos.neuron.amazonaws.com"
INSTALL = f"To install SDK 2.31, run `{PIP_INSTALL} '.[neuron]'` in this package's checkout."

NATIVE = "torch-neuronx is AWS's newer, native PyTorch back end, which this package cannot use."
NATIVE_CURE = (
    f"Make a fresh virtual environment with Python 3.11 to 3.13. {INSTALL} "
    "Or start the instance from a Neuron 2.31 image."
)

ISLPY_VERSION = "2026.1"
ISLPY_CRASH = f"{COMPILER} 2.27 crashes with islpy 2026.2 and later (NCC_ISMP902)."
ISLPY_CURE = f"Run `pip install islpy=={ISLPY_VERSION}`."


def devices() -> list[Path]:
    """The Neuron device files of this machine."""
    return sorted(Path("/dev").glob("neuron[0-9]*"))


def installed_version(package: str) -> str | None:
    """A package's version, or None if it is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def is_native() -> bool:
    """Whether torch-neuronx is the native back end, which took over that name in SDK 2.33."""
    try:
        entry_points = metadata.distribution("torch-neuronx").entry_points
    except metadata.PackageNotFoundError:
        return False
    return bool(entry_points.select(group="torch_dynamo_backends", name="neuron"))


def islpy_crashes_compiler() -> bool:
    """Whether the compiler and islpy are a pair that is known to crash, although pip allows it."""
    compiler, islpy = installed_version(COMPILER) or "0", installed_version("islpy") or "0"
    return compiler in SpecifierSet("==2.27.*") and islpy in SpecifierSet(">=2026.2")


def versions(*, compiling: bool) -> dict[str, str]:
    """Returns the version of each of the SDK's packages, or refuses an SDK that cannot do the job.

    Loading never runs the compiler, so whether it may be absent is left to NxD's import.
    """
    if is_native():
        raise InputError(f"{NATIVE} {NATIVE_CURE}", code="sdk_missing")
    if compiling and islpy_crashes_compiler():
        raise InputError(f"{ISLPY_CRASH} {ISLPY_CURE}", code="sdk_missing")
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


def put_scripts_on_path() -> None:
    """Puts this environment's programs first on PATH, as activating it would.

    The SDK runs `libneuronpjrt-path` when it is imported, and `neuronx-cc` when it compiles.
    """
    folders = dict.fromkeys([sysconfig.get_path("scripts"), *os.get_exec_path()])
    os.environ["PATH"] = os.pathsep.join(folders)


def import_nxd() -> Any:
    """Prepares the environment, then imports and returns `neuronx_distributed`."""
    put_scripts_on_path()
    if not devices():  # NxD would ask the machine which chip it has
        os.environ.setdefault("NEURON_PLATFORM_TARGET_OVERRIDE", "trn2")
    os.environ.setdefault("NXD_LOG_LEVEL", "error")  # NxD logs to standard output, where results go
    try:
        return import_module("neuronx_distributed")
    except (ImportError, OSError, RuntimeError) as error:
        message = f"The Neuron SDK does not import ({error}). Run `qwen25-omni doctor`. {INSTALL}"
        raise EngineError(message, code="sdk_missing") from error
