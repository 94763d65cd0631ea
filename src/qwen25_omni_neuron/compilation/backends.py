"""Joins the settings to the back ends that they name."""

from qwen25_omni_neuron.backends.cpu.backend import CpuBackend
from qwen25_omni_neuron.backends.neuron.backend import NeuronBackend
from qwen25_omni_neuron.backends.neuron.cores import Chips
from qwen25_omni_neuron.backends.protocol import Backend
from qwen25_omni_neuron.components.settings import Settings
from qwen25_omni_neuron.progress import Progress


def backends_by_component(
    settings: Settings, progress: Progress, chips: Chips | None = None
) -> dict[str, Backend]:
    """Nothing is started or imported until a back end compiles or loads."""
    by_name: dict[str, Backend] = {
        "cpu": CpuBackend(),
        "neuron": NeuronBackend(settings.compiler_flags, chips, progress),
    }
    return {component: by_name[settings.backend_of(component)] for component in settings.components}
