"""The SDK's packages, the system's and Python's, and the back end that follows from them."""

import platform
import re
from importlib import metadata

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from qwen25_omni_neuron.backends.neuron import sdk
from qwen25_omni_neuron.diagnostics.doctor import probes, releases
from qwen25_omni_neuron.diagnostics.doctor.findings import Finding, Findings
from qwen25_omni_neuron.diagnostics.doctor.releases import NATIVE, Release

UBUNTU_26_GLIBC = "2.43"


def backend() -> Findings:
    """Says which back end `compile` takes when it is given none."""
    release = releases.installed()
    if not sdk.devices():
        yield Finding("back end", "ok", "The default is cpu, because there is no Neuron device.")
    elif release:
        yield Finding("back end", "ok", f"The default is {release.backend}, for the installed SDK.")
    else:
        detail = f"The default will be {releases.expected().backend}, once its SDK is installed."
        yield Finding("back end", "ok", detail)


def system_packages() -> Findings:
    """Checks that the Neuron runtime's system packages are installed."""
    release = releases.expected()
    for package, wanted in release.system_packages.items():
        cure = f"Install {package} {wanted} or later, as in AWS's Neuron setup guide."
        if not (probes.find("dpkg-query") or probes.find("rpm")):
            yield Finding(package, "warning", "Unknown: there is neither dpkg nor rpm.", cure)
        elif version := _system_package(package):
            yield release.judge(package, version, wanted, cure)
        else:
            yield Finding(package, "problem", "It is not installed.", cure)


def _system_package(package: str) -> str | None:
    # dpkg still lists a package that was removed but not purged.
    answer = probes.ask("dpkg-query", "--show", "--showformat=${db:Status-Status} ${Version}", package)
    status, _, version = (answer or "").partition(" ")
    if status == "installed":
        return version
    return probes.ask("rpm", "--query", "--queryformat=%{VERSION}", package)


def python() -> Findings:
    """Checks that AWS builds the SDK for this Python."""
    release, version = releases.expected(), platform.python_version()
    if release.suits_python:
        yield Finding("python", "ok", version)
    else:
        detail = f"{version}, where SDK {release.number} needs {release.pythons[0]} to {release.pythons[-1]}."
        yield Finding("python", "problem", detail, _start_afresh(release))


def sdk_packages() -> Findings:
    """Checks each Python package of the SDK against what this package requires."""
    release = releases.expected()
    try:
        requirements = release.requirements()
    except metadata.PackageNotFoundError:
        detail = "It is not installed, so the versions that it requires are unknown."
        yield Finding(releases.PACKAGE, "problem", detail, release.install)
    else:
        yield from (_python_package(release, *requirement) for requirement in requirements.items())


def _python_package(release: Release, package: str, wanted: SpecifierSet) -> Finding:
    found, cure = sdk.installed_version(package), release.install
    if found is None and release.loads_without_compiler and package in (sdk.COMPILER, "islpy"):
        return Finding(package, "warning", "It is not installed, so this host cannot compile.", cure)
    if found is None:
        return Finding(package, "problem", "It is not installed.", cure)
    try:
        version = Version(found)
    except InvalidVersion:
        return Finding(package, "problem", f"{found!r} is not a version.", cure)
    if version < Version(sdk.FIRST_REAL_VERSIONS.get(package, "0")):
        return Finding(package, "problem", f"{found} is PyPI's placeholder, not AWS's package.", cure)
    if package == "torch" and (series := _torch_of_sdk()) not in (None, f"{version.major}.{version.minor}"):
        detail = f"{found}, but torch-neuronx is built for {series}."
        return Finding(package, "problem", detail, f"Run `pip install 'torch=={series}.*'`.")
    if package == sdk.COMPILER and sdk.islpy_crashes_compiler():
        return Finding(package, "problem", f"{found}. {sdk.ISLPY_CRASH}", sdk.ISLPY_CURE)
    if not wanted.contains(version, prereleases=True):
        return Finding(package, "warning", f"{found}, where this release is for {wanted}.", cure)
    return Finding(package, "ok", found)


def _torch_of_sdk() -> str | None:
    """The PyTorch that torch-neuronx is built for, such as 2.14. Its own version begins with that."""
    version = releases.installed() and sdk.installed_version("torch-neuronx")
    return ".".join(version.split(".")[:2]) if version else None


def c_library() -> Findings:
    """Checks that the native SDK's wheel can load here. Those of 2.33 are built for Ubuntu 26.04 alone."""
    if releases.expected() is not NATIVE or not (here := platform.libc_ver()[1]):
        return
    cure = (
        "Install this package into the Neuron image's own environment, which is in /opt, "
        "or use the image with Ubuntu 26.04."
    )
    if releases.installed() is None:
        if Version(here) < Version(UBUNTU_26_GLIBC):
            detail = (
                f"{here}. AWS's wheels of SDK 2.33 support only Ubuntu 26.04, which has {UBUNTU_26_GLIBC}."
            )
            yield Finding("glibc", "warning", detail, cure)
    elif (needed := _glibc_of("torch-neuronx")) > Version(here):
        yield Finding("glibc", "problem", f"{here}, but this torch-neuronx needs {needed}.", cure)
    else:
        yield Finding("glibc", "ok", here)


def _glibc_of(package: str) -> Version:
    """The newest version of glibc whose symbols a package's libraries ask for."""
    libraries = (file.read_binary() for file in metadata.files(package) or () if ".so" in file.suffixes)
    asked = {found for library in libraries for found in re.findall(rb"GLIBC_(2\.\d+)\0", library)}
    return max((Version(each.decode()) for each in asked), default=Version("0"))


def mixed_install() -> Findings:
    """Checks that the native SDK was not installed over the older one."""
    if releases.installed() is NATIVE and sdk.installed_version("neuronx-distributed"):
        detail = "It belongs to SDK 2.31, and cannot work with this torch-neuronx."
        yield Finding("neuronx-distributed", "warning", detail, _start_afresh(NATIVE))


def _start_afresh(release: Release) -> str:
    pythons = f"{release.pythons[0]} to {release.pythons[-1]}"
    return f"Make a fresh virtual environment with Python {pythons}. {release.install}"
