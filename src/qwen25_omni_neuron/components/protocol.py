"""What a component is given, and what it tells the rest of the package about itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from qwen25_omni_neuron.backends.catalog import BACKENDS
from qwen25_omni_neuron.backends.cpu.host import has_amx
from qwen25_omni_neuron.backends.protocol import Backend, GraphSpec, Inputs, NamedTensors
from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.checkpoint.tensors import TensorShapes
from qwen25_omni_neuron.components.buckets import Buckets, ByKind


@dataclass(frozen=True)
class Settings:
    """The checked choices that shape a build. `make_settings` makes them, and the manifest stores them."""

    backend: str
    tensor_parallel_size: int
    max_model_len: int
    max_num_seqs: int
    kv_cache_tokens: int
    dtype: str
    speech_dtype: str
    components: tuple[str, ...]
    place: Mapping[str, str]  # components that run elsewhere than on `backend`
    buckets: Buckets
    compiler_flags: Mapping[str, str]  # for each component, beside the defaults
    weight_layout: bool  # whether the compiler rearranges a decoder's weights for its decode graph

    @property
    def uses_neuron(self) -> bool:
        """Whether any of the build's back ends runs on NeuronCores."""
        return any(BACKENDS[name].on_neuron for name in (self.backend, *self.place.values()))

    @property
    def uses_gpu(self) -> bool:
        """Whether any of the build's back ends runs on a GPU."""
        return any(BACKENDS[name].on_gpu for name in (self.backend, *self.place.values()))

    @property
    def vocoder_on_gpu(self) -> bool:
        """Whether the vocoder runs on a GPU, as it does beside a DiT there. Otherwise it is on the host."""
        return "dit" in self.components and BACKENDS[self.backend_of("dit")].on_gpu

    def backend_of(self, component: str) -> str:
        """The name of the back end that runs a component."""
        return self.place.get(component, self.backend)

    def ranks_of(self, component: str) -> int:
        """How many ranks share a component. One that stays on the host of a Neuron build has one."""
        beside_neuron = self.uses_neuron and not BACKENDS[self.backend_of(component)].on_neuron
        return 1 if beside_neuron else self.tensor_parallel_size

    def dtype_name(self, component: str) -> str:
        """`dtype_of`, as the settings and the reports spell it."""
        return str(self.dtype_of(component)).removeprefix("torch.")

    def dtype_of(self, component: str) -> torch.dtype:
        """The precision of a component, or of the vocoder. The host's vocoder follows this machine's CPU."""
        # Its float32 kernels save multiplications in a way that bfloat16 is too coarse for. Vector
        # instructions for bfloat16 do not make up for that, and only matrix units can.
        if component == "vocoder" and not (self.vocoder_on_gpu or has_amx()):
            return torch.float32
        return getattr(torch, self.speech_dtype if component in ("dit", "vocoder") else self.dtype)


class Component(ABC):
    """One compiled part of the model. Unless its type says otherwise, `config` is the part's own record."""

    name: str
    graph_version: int  # raised whenever its graphs change, which makes stored ones stale
    module: Callable[..., torch.nn.Module]  # takes (config, dtype, collectives), unless `spec` adds more
    rank_weights: Callable[..., NamedTensors]  # takes (config, tensors, shard)
    runner: Callable[..., Any]  # takes (graph, config, settings, tensors)
    bucket_name: Callable[..., str]  # takes one of `sizes`
    for_speech = False  # only a spoken reply needs it
    has_cache = False  # its graphs and buckets follow max_model_len and max_num_seqs
    compile_last = False  # so that its failure holds up no other component
    optional_kinds: tuple[str, ...] = ()  # of bucket. If such a graph fails to compile, it is left out.

    @abstractmethod
    def default_buckets(self, backend: type[Backend], max_model_len: int, max_num_seqs: int) -> ByKind:
        """The default sizes of each of its kinds of bucket."""

    @abstractmethod
    def inputs(self, config: Any, size: Any, dtype: torch.dtype) -> Inputs:
        """The arguments of the module's `forward` in one bucket."""

    @abstractmethod
    def layer_values(self, config: Any, size: Any, shard: Shard) -> tuple[int, int]:
        """Estimates working memory: the values in one layer's attention scores, and in its activations."""

    def optional_buckets(self, backend: type[Backend], buckets: Buckets) -> ByKind:
        """The default sizes of each of its optional kinds, which follow the chosen sizes of the others."""
        return {}

    def bucket_problem(self, config: Any, settings: Settings) -> str | None:
        """Says why its chosen buckets cannot be used, or returns None if they can."""
        return None

    def region_layers(self, config: Any, size: Any) -> int | None:
        """The most layers to compile as one region and reuse, or None to make the graph one program.

        Regions are traced sooner, but each is a launch. So only a graph whose calls are long has them.
        """
        return 4

    def sizes(self, settings: Settings) -> Sequence[Any]:
        """The size of each of its graphs."""
        return getattr(settings.buckets, self.name)

    def spec(self, config: Any, settings: Settings) -> GraphSpec:
        """Describes its graphs, and the options for compiling them, to a back end."""
        dtype, ranks = settings.dtype_of(self.name), settings.ranks_of(self.name)
        buckets = {self.bucket_name(size): self.inputs(config, size, dtype) for size in self.sizes(settings)}
        plain = replace(settings, buckets=replace(settings.buckets, **dict.fromkeys(self.optional_kinds, ())))
        optional = frozenset(buckets) - set(map(self.bucket_name, self.sizes(plain)))
        layers = {self.bucket_name(size): self.region_layers(config, size) for size in self.sizes(settings)}
        module = partial(self.module, config, dtype)
        return GraphSpec(self.name, ranks, module, buckets, optional=optional, region_layers=layers)

    def check_tensors(self, config: ModelConfig, shapes: TensorShapes) -> None:
        """Converts its weights on shapes alone, so that a wrong checkpoint is refused at once."""
        list(self.rank_weights(config.of(self.name), shapes, Shard()))
