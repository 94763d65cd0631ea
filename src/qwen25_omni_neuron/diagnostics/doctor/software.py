"""The packages of SDK 2.31: the system's, and Python's."""

import re

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from qwen25_omni_neuron.backends.neuron import sdk
from qwen25_omni_neuron.diagnostics.doctor import probes
from qwen25_omni_neuron.diagnostics.doctor.findings import Finding, Findings

SYSTEM_PACKAGES = {"aws-neuronx-runtime-lib": "2.33.10.0", "aws-neuronx-collectives": "2.33.10.0"}
PYTHON_PACKAGES = {
    sdk.COMPILER: "==2.26.6360.0",
    "islpy": f"=={sdk.ISLPY_VERSION}",
    "torch-neuronx": "==2.9.0.2.15.32035",
    "neuronx-distributed": "==0.19.28492",
    "torch": "==2.9.*",
    "transformers": "==4.57.*",
}


def system_packages() -> Findings:
    """Checks that the Neuron runtime's system packages are installed."""
    for package, wanted in SYSTEM_PACKAGES.items():
        cure = f"Install {package} {wanted} as in AWS's Neuron setup guide."
        if not (probes.find("dpkg-query") or probes.find("rpm")):
            yield Finding(package, "warning", "Unknown: there is neither dpkg nor rpm.", cure)
        elif version := _system_package(package):
            yield system_version(package, version, wanted, cure)
        else:
            yield Finding(package, "problem", "It is not installed.", cure)


def _system_package(package: str) -> str | None:
    # dpkg still lists a package that was removed but not purged.
    answer = probes.ask("dpkg-query", "--show", "--showformat=${db:Status-Status} ${Version}", package)
    status, _, version = (answer or "").partition(" ")
    if status == "installed":
        return version
    return probes.ask("rpm", "--query", "--queryformat=%{VERSION}", package)


def system_version(check: str, version: str, wanted: str, cure: str) -> Finding:
    """Judges a version that was found: one older than `wanted` gets a warning."""
    number = re.match(r"\d+(\.\d+)*", version)
    if number and Version(number[0]) >= Version(wanted):
        return Finding(check, "ok", version.strip())
    return Finding(check, "warning", f"{version.strip()}, where SDK 2.31 has {wanted}.", cure)


def sdk_packages() -> Findings:
    """Checks the version of each Python package of the SDK."""
    if sdk.is_native():  # the cure is a new environment, so the rest of this one does not matter
        yield Finding("torch-neuronx", "problem", sdk.NATIVE, sdk.NATIVE_CURE)
    else:
        yield from map(_python_package, PYTHON_PACKAGES)


def _python_package(package: str) -> Finding:
    found, wanted = sdk.installed_version(package), PYTHON_PACKAGES[package]
    if found is None and package in (sdk.COMPILER, "islpy"):
        return Finding(package, "warning", "It is not installed, so this host cannot compile.", sdk.INSTALL)
    if found is None:
        return Finding(package, "problem", "It is not installed.", sdk.INSTALL)
    try:
        version = Version(found)
    except InvalidVersion:
        return Finding(package, "problem", f"{found!r} is not a version.", sdk.INSTALL)
    if version < Version(sdk.FIRST_REAL_VERSIONS.get(package, "0")):
        return Finding(package, "problem", f"{found} is PyPI's placeholder, not AWS's package.", sdk.INSTALL)
    if package == "islpy" and sdk.islpy_crashes_compiler():
        return Finding(package, "problem", f"{found}. {sdk.ISLPY_CRASH}", sdk.ISLPY_CURE)
    if version not in SpecifierSet(wanted, prereleases=True):
        return Finding(package, "warning", f"{found}, where this release is for {wanted}.", sdk.INSTALL)
    return Finding(package, "ok", found)
