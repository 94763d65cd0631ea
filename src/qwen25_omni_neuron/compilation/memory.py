"""What a build needs of one NeuronCore's memory. Weights and caches are exact; the rest is an estimate."""

from dataclasses import dataclass

from qwen25_omni_neuron.backends.catalog import BACKENDS
from qwen25_omni_neuron.backends.neuron.cores import CORE_BYTES
from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.components.catalog import CATALOG
from qwen25_omni_neuron.components.protocol import Settings
from qwen25_omni_neuron.errors import InputError

GB = 10**9
RUNTIME_BYTES = 1 * GB  # an allowance for compiled code and the runtime's own buffers
LIVE_COPIES = 3  # of a layer's scores and widest activation, each in float32


@dataclass(frozen=True)
class ComponentMemory:
    """The bytes that one component needs on each core."""

    weights: int
    kv_cache: int
    working: int  # of its largest bucket


@dataclass(frozen=True)
class DeviceMemory:
    """The bytes that a build needs on each core."""

    components: dict[str, ComponentMemory]
    weights: int
    kv_cache: int
    working: int  # a core runs one graph at a time, so only the largest counts

    @property
    def total(self) -> int:
        """The weights, the caches and the working memory together."""
        return self.weights + self.kv_cache + self.working

    @property
    def fits(self) -> bool:
        """Whether a core has that much."""
        return self.total <= CORE_BYTES

    def __str__(self) -> str:
        return (
            f"{self.total / GB:.1f} GB of a core's {CORE_BYTES // GB} GB "
            f"(weights {self.weights / GB:.1f}, KV cache {self.kv_cache / GB:.1f}, "
            f"estimated working memory {self.working / GB:.1f})"
        )


def device_memory(config: ModelConfig, settings: Settings) -> DeviceMemory:
    """Adds up the memory of the components that run on NeuronCores."""
    on_device = [name for name in settings.components if BACKENDS[settings.backend_of(name)].on_neuron]
    parts = {name: _component_memory(name, config, settings) for name in on_device}
    return DeviceMemory(
        parts,
        weights=sum(part.weights for part in parts.values()),
        kv_cache=sum(part.kv_cache for part in parts.values()),
        working=max((part.working + RUNTIME_BYTES for part in parts.values()), default=0),
    )


def check_fits(config: ModelConfig, settings: Settings) -> None:
    """Refuses settings that need more memory than a core has."""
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
    component, own, shard = CATALOG[name], config.of(name), Shard(0, settings.ranks_of(name))
    module = component.spec(own, settings).build()
    values = max(component.layer_values(own, size, shard) for size in component.sizes(settings))
    weights = sum(tensor.nbytes for tensor in module.parameters())
    kv_cache = sum(tensor.nbytes for tensor in module.buffers())
    return ComponentMemory(weights, kv_cache, LIVE_COPIES * 4 * values)
