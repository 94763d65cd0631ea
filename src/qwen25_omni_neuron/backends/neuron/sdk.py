"""Finds and imports the Neuron SDK, and says what is wrong with an installation that cannot work."""

import os
import sysconfig
from functools import partial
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

NATIVE_INSTALL = (
    "Use the PyTorch environment of a Neuron 2.33 image or later, or make a fresh one and run "
    f"`{PIP_INSTALL} '.[neuron-native]'` in this package's checkout."
)

ISLPY_VERSION = "2026.1"
ISLPY_CRASH = f"{COMPILER} 2.27 crashes with islpy 2026.2 and later (NCC_ISMP902)."
ISLPY_CURE = f"Run `pip install islpy=={ISLPY_VERSION}`."

NO_BARRIER = "NEURON_RT_DISABLE_EXECUTION_BARRIER"
NO_BARRIER_RISK = "lets one core overtake another, which can corrupt a reply with no error"

_missing = partial(InputError, code="sdk_missing")


def devices() -> list[Path]:
    """The Neuron device files of this machine."""
    return sorted(Path("/dev").glob("neuron[0-9]*"))


def instance_family() -> str | None:
    """The kind of EC2 instance that this is, such as trn2, or None if the machine does not say."""
    try:
        return Path("/sys/devices/virtual/dmi/id/product_name").read_text().partition(".")[0].strip()
    except OSError:
        return None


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


def installed_backend() -> str | None:
    """The back end whose SDK is installed, or None. The two SDKs cannot share an environment."""
    if is_native():
        return "neuron-native"
    return "neuron" if _is_real("torch-neuronx") else None


def islpy_crashes_compiler() -> bool:
    """Whether the compiler and islpy are a pair that is known to crash, although pip allows it."""
    compiler, islpy = installed_version(COMPILER) or "0", installed_version("islpy") or "0"
    return compiler in SpecifierSet("==2.27.*") and islpy in SpecifierSet(">=2026.2")


def versions(*, compiling: bool) -> dict[str, str]:
    """Returns the version of each of the SDK's packages, or refuses an SDK that cannot do the job.

    Loading never runs the compiler, so whether it may be absent is left to NxD's import.
    """
    if is_native():
        raise _missing(
            "The neuron back end needs SDK 2.31, but this torch-neuronx is AWS's newer, native PyTorch back "
            f"end. Compile with --backend neuron-native. {INSTALL} That needs a fresh environment."
        )
    if compiling and islpy_crashes_compiler():
        raise _missing(f"{ISLPY_CRASH} {ISLPY_CURE}")
    needed = [each for each in FIRST_REAL_VERSIONS if compiling or each != COMPILER or _is_real(each)]
    newer = " On a Neuron 2.33 image or later, you need neuron-native instead: run `qwen25-omni doctor`."
    cure = INSTALL if installed_backend() else INSTALL + newer
    return {package: _real_version(package, cure) for package in needed}


def native_versions() -> dict[str, str]:
    """Returns the versions that shape the native SDK's graphs, or refuses any other SDK.

    Loading needs the compiler too, because its version is part of the cache's key.
    """
    if installed_backend() == "neuron":
        raise _missing(
            "The neuron-native back end needs SDK 2.33 or later, but this torch-neuronx is the older one. "
            f"Compile with --backend neuron. {NATIVE_INSTALL}"
        )
    found = {package: _real_version(package, NATIVE_INSTALL) for package in ("torch-neuronx", COMPILER)}
    found["torch"] = Version(metadata.version("torch")).public  # with CUDA or without, it traces alike
    return found | ({"nki": nki} if (nki := installed_version("nki")) else {})


def _is_real(package: str) -> bool:
    return Version(installed_version(package) or "0") >= Version(FIRST_REAL_VERSIONS[package])


def _real_version(package: str, cure: str) -> str:
    version = installed_version(package)
    if version is None or not _is_real(package):
        problem = f"{version} is PyPI's placeholder, not AWS's package" if version else "is not installed"
        raise _missing(f"{package} {problem}. {cure} Without Trainium, compile with --backend cpu.")
    return version


def path_with_scripts() -> str:
    """PATH with this environment's programs first, as activating it would give.

    The SDK runs `libneuronpjrt-path` when it is imported, and `neuronx-cc` when it compiles.
    """
    return os.pathsep.join(dict.fromkeys([sysconfig.get_path("scripts"), *os.get_exec_path()]))


def put_scripts_on_path() -> None:
    """Sets this process's PATH to `path_with_scripts()`."""
    os.environ["PATH"] = path_with_scripts()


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
