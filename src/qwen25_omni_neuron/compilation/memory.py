"""What a build needs of a NeuronCore or a GPU. Weights and caches are exact; the rest is an estimate."""

from dataclasses import dataclass, replace

from qwen25_omni_neuron.backends.catalog import BACKENDS
from qwen25_omni_neuron.backends.protocol import FEW_SEQS, GraphSpec
from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.components.catalog import CATALOG
from qwen25_omni_neuron.components.protocol import Settings
from qwen25_omni_neuron.components.vocoder import graph as vocoder
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.layers.kv_cache import BLOCK_ROWS

GB = 10**9
RUNTIME_BYTES = 1 * GB  # an allowance for compiled code and the runtime's own buffers
LIVE_COPIES = 3  # of a layer's scores and widest activation, each in float32
DEFAULT_SHARE = 0.8  # of a device, with the default KV cache. The rest is for the allocator's waste.
MOST_DEFAULT_TOKENS = 2**20  # a small model would otherwise get a cache that nothing fills


@dataclass(frozen=True)
class ComponentMemory:
    """The bytes that one component needs on each device."""

    weights: int
    kv_cache: int  # or the DiT's left contexts
    working: int  # of its largest bucket


@dataclass(frozen=True)
class DeviceMemory:
    """The bytes that a build needs on each device."""

    components: dict[str, ComponentMemory]
    weights: int
    kv_cache: int
    working: int  # a device runs one graph at a time, so only the largest counts
    limit: int  # what the device has
    device: str  # "core" or "GPU"

    @property
    def total(self) -> int:
        """The weights, the caches and the working memory together."""
        return self.weights + self.kv_cache + self.working

    @property
    def fits(self) -> bool:
        """Whether the device has that much."""
        return self.total <= self.limit

    def __str__(self) -> str:
        return (
            f"{self.total / GB:.1f} GB of a {self.device}'s {self.limit / GB:.0f} GB "
            f"(weights {self.weights / GB:.1f}, KV cache {self.kv_cache / GB:.1f}, "
            f"estimated working memory {self.working / GB:.1f})"
        )


def device_memory(config: ModelConfig, settings: Settings) -> DeviceMemory:
    """Adds up the memory of the components that do not run on the host. A build has one kind of device."""
    limits = {name: BACKENDS[settings.backend_of(name)].device_bytes() for name in settings.components}
    parts = {name: _component_memory(name, config, settings) for name, limit in limits.items() if limit}
    if settings.vocoder_on_gpu and "dit" in parts:
        own, dtype = config.of("vocoder"), settings.dtype_of("vocoder")
        parts["vocoder"] = _memory(vocoder.vocoder_spec(own, dtype), vocoder.layer_values(own))
    return DeviceMemory(
        parts,
        weights=sum(part.weights for part in parts.values()),
        kv_cache=sum(part.kv_cache for part in parts.values()),
        working=max((part.working + RUNTIME_BYTES for part in parts.values()), default=0),
        limit=max(filter(None, limits.values()), default=0),
        device="GPU" if settings.uses_gpu else "core",
    )


def with_default_cache(config: ModelConfig, settings: Settings) -> Settings:
    """The same settings, with KV caches that fill what the device's budget leaves.

    With a decoder on the host they stay modest. Room is left for every component of the model, so that
    one can be added without rebuilding the others.
    """
    decoders = [name for name in settings.components if CATALOG[name].has_cache]
    if not all(BACKENDS[settings.backend_of(name)].device_bytes() for name in decoders):
        return settings
    whole = replace(settings, components=_components_to_allow_for(config, settings))
    base, larger = (device_memory(config, replace(whole, kv_cache_tokens=rows)) for rows in (0, BLOCK_ROWS))
    if not (block_bytes := larger.total - base.total):
        return settings

    def tokens_within(share: float) -> int:
        return int((share * base.limit - base.total) // block_bytes) * BLOCK_ROWS

    # Go past DEFAULT_SHARE only to hold a few whole contexts. Many requests seldom all need a whole one.
    running = min(min(settings.max_num_seqs, FEW_SEQS) * settings.max_model_len, tokens_within(1))
    filling = min(tokens_within(DEFAULT_SHARE), MOST_DEFAULT_TOKENS)
    return replace(settings, kv_cache_tokens=max(filling, running, settings.max_model_len))


def has_room_for_slots(config: ModelConfig, settings: Settings, kv_cache_tokens: int | None) -> bool:
    """Whether the device holds `max_num_seqs` requests beside this cache, or one of a few whole contexts."""
    components = settings.components
    if kv_cache_tokens is None:
        kv_cache_tokens = FEW_SEQS * settings.max_model_len
        components = _components_to_allow_for(config, replace(settings, max_num_seqs=FEW_SEQS))
    return device_memory(
        config, replace(settings, components=components, kv_cache_tokens=kv_cache_tokens)
    ).fits


def check_fits(config: ModelConfig, settings: Settings) -> None:
    """Refuses settings that need more memory than the device has."""
    memory = device_memory(config, settings)
    if not memory.fits:
        raise InputError(
            f"These settings need {memory}. Lower --kv-cache-tokens ({settings.kv_cache_tokens}), "
            f"--max-num-seqs ({settings.max_num_seqs}), --max-model-len ({settings.max_model_len}) "
            "or the largest buckets, "
            + ("compile the 3B, " if settings.uses_gpu else f"raise --tp ({settings.tensor_parallel_size}), ")
            + ("use --dtype bfloat16, " if settings.dtype == "float32" else "")
            + "or leave components out with --components or --place.",
            code="does_not_fit",
        )


def _components_to_allow_for(config: ModelConfig, settings: Settings) -> tuple[str, ...]:
    """All of the model's components if the device can hold them, and otherwise those of the build."""
    every = tuple(name for name in CATALOG if config.of(name))
    least = replace(settings, components=every, kv_cache_tokens=settings.max_model_len)
    return every if device_memory(config, least).fits else settings.components


def _component_memory(name: str, config: ModelConfig, settings: Settings) -> ComponentMemory:
    component, own, shard = CATALOG[name], config.of(name), Shard(0, settings.ranks_of(name))
    layers = [component.layer_values(own, size, shard) for size in component.sizes(settings)]
    holds_scores = not settings.uses_gpu  # a GPU's fused attention never does
    values = max(holds_scores * scores + activations for scores, activations in layers)
    return _memory(component.spec(own, settings), values)


def _memory(spec: GraphSpec, layer_values: int) -> ComponentMemory:
    module = spec.build()
    weights = sum(tensor.nbytes for tensor in module.parameters())
    kv_cache = sum(tensor.nbytes for tensor in module.buffers())
    return ComponentMemory(weights, kv_cache, LIVE_COPIES * 4 * layer_values)
