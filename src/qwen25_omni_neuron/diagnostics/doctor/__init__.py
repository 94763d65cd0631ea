"""Says whether this machine is ready for Trainium or a GPU. It imports neither the SDK nor PyTorch."""

from qwen25_omni_neuron.backends.neuron import sdk
from qwen25_omni_neuron.diagnostics.doctor import gpu, hardware, host, software
from qwen25_omni_neuron.diagnostics.doctor.findings import DoctorReport

NEURON_CHECKS = (
    software.backend,
    hardware.devices,
    hardware.driver,
    software.system_packages,
    software.python,
    software.sdk_packages,
    software.c_library,
    software.mixed_install,
    hardware.cores,
    host.environment,
    host.memory,
    host.disk,
)


def examine() -> DoctorReport:
    """Runs the checks for a GPU where there is one and no Neuron device, and otherwise those for Trainium."""
    if not sdk.devices() and gpu.is_present(view := gpu.ask_torch()):
        return DoctorReport([*gpu.check(view), *host.memory(), *host.disk()])
    return DoctorReport([finding for check in NEURON_CHECKS for finding in check()])
