"""The list of components, and what compiling and loading need from each."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from qwen25_omni_neuron.backends.neuron.sdk import COMPILER
from qwen25_omni_neuron.backends.protocol import Backend, GraphSpec, NamedTensors
from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.checkpoint.tensors import Tensors, TensorShapes
from qwen25_omni_neuron.compilation.manifest import Recipe, as_json, differences
from qwen25_omni_neuron.components.audio import graph as audio_graph
from qwen25_omni_neuron.components.audio import weights as audio_weights
from qwen25_omni_neuron.components.audio.runner import AudioRunner
from qwen25_omni_neuron.components.dit import graph as dit_graph
from qwen25_omni_neuron.components.dit import weights as dit_weights
from qwen25_omni_neuron.components.dit.runner import DitRunner
from qwen25_omni_neuron.components.settings import Settings
from qwen25_omni_neuron.components.talker import graph as talker_graph
from qwen25_omni_neuron.components.talker import weights as talker_weights
from qwen25_omni_neuron.components.talker.runner import TalkerRunner
from qwen25_omni_neuron.components.thinker import graph as thinker_graph
from qwen25_omni_neuron.components.thinker import weights as thinker_weights
from qwen25_omni_neuron.components.thinker.runner import ThinkerRunner
from qwen25_omni_neuron.components.vision import graph as vision_graph
from qwen25_omni_neuron.components.vision import weights as vision_weights
from qwen25_omni_neuron.components.vision.runner import VisionRunner
from qwen25_omni_neuron.components.vocoder import weights as vocoder_weights

UNUSED_TENSORS = audio_weights.UNUSED


@dataclass(frozen=True)
class Component:
    graph_version: int
    spec: Callable[[Any, Settings], GraphSpec]
    runner: Callable[..., Any]
    rank_weights: Callable[[Any, Tensors, Shard], NamedTensors]
    host_weights: Callable[[Any, Tensors], NamedTensors] | None = None


# In the order of compiling. Vision is last, since its graphs are the largest and the likeliest to fail.
CATALOG = {
    "thinker": Component(
        thinker_graph.VERSION,
        thinker_graph.spec,
        ThinkerRunner,
        thinker_weights.rank_weights,
        thinker_weights.host_weights,
    ),
    "audio": Component(audio_graph.VERSION, audio_graph.spec, AudioRunner, audio_weights.rank_weights),
    "talker": Component(talker_graph.VERSION, talker_graph.spec, TalkerRunner, talker_weights.rank_weights),
    "dit": Component(
        dit_graph.VERSION, dit_graph.spec, DitRunner, dit_weights.rank_weights, dit_weights.host_weights
    ),
    "vision": Component(vision_graph.VERSION, vision_graph.spec, VisionRunner, vision_weights.rank_weights),
}


def graph_spec(name: str, config: ModelConfig, settings: Settings) -> GraphSpec:
    return CATALOG[name].spec(config.of(name), settings)


def recipe(
    name: str, config: ModelConfig, settings: Settings, backend: Backend, *, compiling: bool
) -> Recipe:
    """All that shapes a component's graphs."""
    spec = graph_spec(name, config, settings)
    cache = {"max_model_len": settings.max_model_len, "max_num_seqs": settings.max_num_seqs}
    # Only the host reads rotary settings and token ids, so a fine-tune may change them.
    shape = {
        f"model.{key}": value
        for key, value in asdict(config.of(name)).items()
        if not key.startswith(("rope_", "mrope_", "tts_", "enc_"))
    }
    return as_json(
        {
            "backend": settings.backend_of(name),
            **backend.toolchain(spec, compiling=compiling),
            "graph_version": CATALOG[name].graph_version,
            "tensor_parallel_size": settings.ranks_of(name),
            "dtype": str(settings.dtype_of(name)).removeprefix("torch."),
            "buckets": list(spec.buckets),
            **(cache if name in ("thinker", "talker") else {}),
            **shape,
        }
    )


def changes_since(
    built: Recipe, name: str, config: ModelConfig, settings: Settings, backend: Backend
) -> list[str]:
    """Why a component's stored graphs cannot be loaded here and now. It is empty where they can."""
    wanted = recipe(name, config, settings, backend, compiling=False)
    if (compiler := f"sdk.{COMPILER}") in built:
        wanted.setdefault(compiler, built[compiler])  # a host that only runs may have none
    if built.get("graph_version") == wanted["graph_version"]:
        return differences(built, wanted)
    # Another release has its own flags too, and listing them all would bury the reason.
    others = [each for each in differences(built, wanted) if not each.startswith(("graph_version", "flags"))]
    return ["they were built by another release of this package"] * backend.stores_graphs + others


def check_tensors(name: str, config: ModelConfig, settings: Settings, shapes: TensorShapes) -> None:
    """Converts the component's weights on shapes alone, so that a wrong checkpoint is refused at once."""
    component, own = CATALOG[name], config.of(name)
    list(component.rank_weights(own, shapes, Shard()))
    if component.host_weights:
        list(component.host_weights(own, shapes))
    if name == "dit":
        vocoder_weights.host_weights(config.of("vocoder"), shapes, settings.dtype_of("vocoder"))
