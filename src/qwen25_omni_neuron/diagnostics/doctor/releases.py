"""The two Neuron SDKs that this package runs on, and which of them a machine is checked against."""

import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from qwen25_omni_neuron.backends.neuron import sdk
from qwen25_omni_neuron.diagnostics.doctor import probes
from qwen25_omni_neuron.diagnostics.doctor.findings import Finding

PACKAGE = "qwen25-omni-neuron"


@dataclass(frozen=True)
class Release:
    """The earliest SDK that a back end runs on. Its Python packages are listed in pyproject.toml alone."""

    number: str
    backend: str  # also the name of the extra that installs it
    pythons: tuple[str, ...]
    driver: str
    system_packages: Mapping[str, str]
    loads_without_compiler: bool

    @property
    def install(self) -> str:
        """The cure for a Python package that is missing or wrong."""
        return f"Run `{sdk.PIP_INSTALL} '.[{self.backend}]'` in this package's checkout."

    @property
    def suits_python(self) -> bool:
        """Whether AWS builds it for this Python."""
        return platform.python_version().rpartition(".")[0] in self.pythons

    def requirements(self) -> dict[str, SpecifierSet]:
        """The versions that the back end's extra asks for, and those of PyTorch and transformers."""
        wanted: dict[str, SpecifierSet] = {}
        for each in map(Requirement, metadata.requires(PACKAGE) or ()):
            in_extra = each.marker and each.marker.evaluate({"extra": self.backend})
            if in_extra or (not each.marker and each.name in ("torch", "transformers")):
                wanted[each.name] = wanted.get(each.name, SpecifierSet()) & each.specifier
        return wanted

    def judge(self, check: str, version: str, wanted: str, cure: str) -> Finding:
        """Judges the version of a system package: one older than `wanted` gets a warning."""
        if _is_at_least(version, wanted):
            return Finding(check, "ok", version.strip())
        return Finding(check, "warning", f"{version.strip()}, where SDK {self.number} has {wanted}.", cure)


NXD = Release(
    number="2.31",
    backend="neuron",
    pythons=("3.11", "3.12", "3.13"),
    driver="2.29.0.0",
    system_packages={"aws-neuronx-runtime-lib": "2.33.10.0", "aws-neuronx-collectives": "2.33.10.0"},
    loads_without_compiler=True,
)
NATIVE = Release(
    number="2.33",
    backend="neuron-native",
    pythons=("3.12", "3.13", "3.14"),
    driver="2.31.7.0",
    system_packages={"aws-neuronx-runtime-lib": "2.35.30.0", "aws-neuronx-collectives": "2.35.43.0"},
    loads_without_compiler=False,  # the compiler's version is part of each key in its cache
)


def installed() -> Release | None:
    """The SDK whose torch-neuronx is in this environment."""
    return {release.backend: release for release in (NXD, NATIVE)}.get(sdk.installed_backend() or "")


def expected() -> Release:
    """The installed SDK, or else the newest that suits this Python and the driver."""
    driver = probes.driver_version() or NATIVE.driver
    suits_native = NATIVE.suits_python and _is_at_least(driver, NATIVE.driver)
    return installed() or (NATIVE if suits_native or not NXD.suits_python else NXD)


def _is_at_least(version: str, least: str) -> bool:
    number = re.match(r"\d+(\.\d+)*", version)
    return number is not None and Version(number[0]) >= Version(least)
