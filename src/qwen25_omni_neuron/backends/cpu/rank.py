"""A rank on the host's CPU."""

from qwen25_omni_neuron.backends.cpu.primitives import tuned
from qwen25_omni_neuron.backends.pytorch.rank import Rank


class CpuRank(Rank):
    """Runs the module as it is, with the primitives that are fastest on this CPU."""

    swap = staticmethod(tuned)
