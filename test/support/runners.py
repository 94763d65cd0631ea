"""One component in this process at TP=1, without the engine."""

from functools import partial

from qwen25_omni_neuron.backends.cpu.backend import LocalGraph
from qwen25_omni_neuron.backends.cpu.primitives import tuned
from qwen25_omni_neuron.backends.ranks.loading import load_rank
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.compilation.recipes import CATALOG, graph_spec
from qwen25_omni_neuron.components.settings import make_settings
from qwen25_omni_neuron.layers.collectives import Collectives
from support.builds import SMALL

# "traced" keeps the primitives that Trainium compiles. "tuned" swaps in those of the cpu back end.
PRIMITIVES = {"traced": lambda module, uniform_rows: module, "tuned": tuned}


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
    module = load_rank(spec, weights, 0, Collectives(), swap=PRIMITIVES[primitives])
    return CATALOG[name].runner(LocalGraph(spec, module), config.of(name), settings, tensors)
