"""One component in this process at TP=1, without the engine."""

from functools import partial

from qwen25_omni_neuron.backends.blocking import DeviceThread
from qwen25_omni_neuron.backends.cpu.primitives import tuned
from qwen25_omni_neuron.backends.cuda.primitives import fused
from qwen25_omni_neuron.backends.pytorch.rank import Rank
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.compilation.recipes import CATALOG, graph_spec
from qwen25_omni_neuron.components.settings import make_settings
from support.builds import SMALL

# "traced" keeps the primitives that Trainium compiles. "tuned" are those of `cpu`, and "fused" of `cuda`.
PRIMITIVES = {"traced": lambda module, uniform_rows: module, "tuned": tuned, "fused": fused}


def blocks_of(request):
    """The table of one of four requests. Request 0 has its blocks side by side, and the others' are mixed."""
    return range(1, 9) if request == 0 else range(40 - request, 8, -4)


def small_settings(config, **changes):
    return make_settings(
        config, **{key: value for key, value in {**SMALL, **changes}.items() if key != "progress"}
    )


def load_runner(folder, name, primitives="tuned", **changes):
    checkpoint = open_checkpoint(folder)
    config, tensors = checkpoint.config, checkpoint.tensors()
    settings = small_settings(config, **changes)
    spec = graph_spec(name, config, settings)
    weights = partial(CATALOG[name].rank_weights, config.of(name), tensors)
    rank = Rank()
    rank.swap = PRIMITIVES[primitives]
    graph = DeviceThread().graph(spec, rank.load(spec, weights))
    return CATALOG[name].runner(graph, config.of(name), settings, tensors)
