"""What a build needs of one NeuronCore's memory. Weights and caches are exact; the rest is an estimate."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.compilation.catalog import graph_spec
from qwen25_omni_neuron.components.settings import Settings
from qwen25_omni_neuron.components.vision.graph import QUERIES_AT_ONCE
from qwen25_omni_neuron.errors import InputError

GB = 10**9
CORE_BYTES = 24 * GB  # a logical core of Trainium2 at LNC=2
RUNTIME_BYTES = 1 * GB  # an allowance for compiled code and the runtime's own buffers
LIVE_COPIES = 3  # of a layer's scores and widest activation, each in float32


@dataclass(frozen=True)
class ComponentMemory:
    weights: int
    kv_cache: int
    working: int  # of its largest bucket


@dataclass(frozen=True)
class DeviceMemory:
    """Bytes on each core."""

    components: dict[str, ComponentMemory]

    @property
    def weights(self) -> int:
        return sum(part.weights for part in self.components.values())

    @property
    def kv_cache(self) -> int:
        return sum(part.kv_cache for part in self.components.values())

    @property
    def working(self) -> int:
        """A core runs one graph at a time, so only the largest counts."""
        return max((part.working + RUNTIME_BYTES for part in self.components.values()), default=0)

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache + self.working

    @property
    def fits(self) -> bool:
        return self.total <= CORE_BYTES

    def __str__(self) -> str:
        return (
            f"{self.total / GB:.1f} GB of a core's {CORE_BYTES // GB} GB "
            f"(weights {self.weights / GB:.1f}, KV cache {self.kv_cache / GB:.1f}, "
            f"estimated working memory {self.working / GB:.1f})"
        )


def device_memory(config: ModelConfig, settings: Settings) -> DeviceMemory:
    on_device = [name for name in settings.components if settings.backend_of(name) == "neuron"]
    return DeviceMemory({name: _component_memory(name, config, settings) for name in on_device})


def check_fits(config: ModelConfig, settings: Settings) -> None:
    memory = device_memory(config, settings)
    if not memory.fits:
        raise InputError(
            f"These settings need {memory}. Lower --max-num-seqs ({settings.max_num_seqs}), "
            f"--max-model-len ({settings.max_model_len}) or the largest buckets, "
            f"raise --tp ({settings.tensor_parallel_size}), "
            + ("use --dtype bfloat16, " if settings.dtype == "float32" else "")
            + "or leave components out with --components or --place.",
            code="does_not_fit",
        )


def _component_memory(name: str, config: ModelConfig, settings: Settings) -> ComponentMemory:
    spec = graph_spec(name, config, settings)
    module = spec.build()
    layer_values = max(
        _layer_values(name, config, spec.tensor_parallel_size, [tensor.shape for tensor in inputs])
        for inputs in spec.buckets.values()
    )
    return ComponentMemory(
        _bytes(module.parameters()), _bytes(module.buffers()), LIVE_COPIES * 4 * layer_values
    )


def _layer_values(name: str, config: ModelConfig, ranks: int, shapes: list[tuple[int, ...]]) -> int:
    """Values in one layer's attention scores and widest activation, for a bucket with these input shapes."""
    own, rows = config.of(name), shapes[0][0]
    if name == "vision":
        heads, width, inner = own.num_heads, own.hidden_size, 2 * own.intermediate_size
        pairs = min(rows, QUERIES_AT_ONCE) * rows
    elif name == "audio":
        heads, width, inner = own.encoder_attention_heads, 3 * own.d_model, own.encoder_ffn_dim
        pairs, rows = rows * own.n_window**2, rows * own.chunk_frames
    elif name == "dit":
        heads, width, inner = own.num_attention_heads, own.hidden_size, own.ff_mult * own.hidden_size
        pairs, rows = 2 * rows * 3 * own.block_size, 2 * rows
    else:
        heads, width, inner = own.num_attention_heads, own.hidden_size, 2 * own.intermediate_size
        rows *= shapes[0][1]
        pairs = rows * (shapes[-1][0] + shapes[0][1])  # the cache, and the new tokens
    return math.ceil(heads / ranks) * pairs + rows * max(width, math.ceil(inner / ranks))


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
