"""The list of back ends. The default is the first one that suits the machine."""

from qwen25_omni_neuron.backends.cpu.backend import CpuBackend
from qwen25_omni_neuron.backends.cuda.backend import CudaBackend
from qwen25_omni_neuron.backends.neuron import sdk
from qwen25_omni_neuron.backends.neuron.backend import NeuronBackend
from qwen25_omni_neuron.backends.neuron_native.backend import NativeBackend
from qwen25_omni_neuron.backends.protocol import Backend

BACKENDS: dict[str, type[Backend]] = {
    "neuron": NeuronBackend,
    "neuron-native": NativeBackend,
    "cuda": CudaBackend,
    "cpu": CpuBackend,
}


def for_installed_sdk(name: str) -> str:
    """Returns `name` or, for a Neuron back end, the back end of whichever Neuron SDK is installed."""
    on_neuron = name in BACKENDS and BACKENDS[name].on_neuron
    return (on_neuron and sdk.installed_backend()) or name
