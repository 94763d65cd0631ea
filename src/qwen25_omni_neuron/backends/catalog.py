"""The list of back ends. The default is the first one that suits the machine."""

from qwen25_omni_neuron.backends.cpu.backend import CpuBackend
from qwen25_omni_neuron.backends.neuron.backend import NeuronBackend
from qwen25_omni_neuron.backends.protocol import Backend

BACKENDS: dict[str, type[Backend]] = {"neuron": NeuronBackend, "cpu": CpuBackend}
