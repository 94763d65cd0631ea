"""The list of components, in the order of the manifest."""

from qwen25_omni_neuron.components.audio.component import AudioComponent
from qwen25_omni_neuron.components.dit.component import DitComponent
from qwen25_omni_neuron.components.protocol import Component
from qwen25_omni_neuron.components.talker.component import TalkerComponent
from qwen25_omni_neuron.components.thinker.component import ThinkerComponent
from qwen25_omni_neuron.components.vision.component import VisionComponent

_KINDS = (ThinkerComponent, VisionComponent, AudioComponent, TalkerComponent, DitComponent)
CATALOG: dict[str, Component] = {kind.name: kind() for kind in _KINDS}
