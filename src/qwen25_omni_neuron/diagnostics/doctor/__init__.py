"""Says whether this machine can compile and run on Trainium. It imports neither the SDK nor PyTorch."""

from qwen25_omni_neuron.diagnostics.doctor import hardware, host, software
from qwen25_omni_neuron.diagnostics.doctor.findings import Report

CHECKS = (
    software.backend,
    hardware.devices,
    hardware.driver,
    software.system_packages,
    software.python,
    software.sdk_packages,
    software.mixed_install,
    hardware.cores,
    host.environment,
    host.memory,
    host.disk,
)


def examine() -> Report:
    """Runs every check."""
    return Report([finding for check in CHECKS for finding in check()])
