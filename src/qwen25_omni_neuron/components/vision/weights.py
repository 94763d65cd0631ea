"""The vision encoder's tensors."""

from qwen25_omni_neuron.backends.protocol import NamedTensors
from qwen25_omni_neuron.checkpoint.config import VisionConfig
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.checkpoint.tensors import Tensors
from qwen25_omni_neuron.components.conversion import Converter


def rank_weights(config: VisionConfig, tensors: Tensors, shard: Shard) -> NamedTensors:
    """Yields one rank's parameters of `VisionEncoder`."""
    visual = Converter(tensors, "thinker.visual.")
    width, heads = config.hidden_size, shard.split(config.num_heads, config.head_dim)
    # A convolution whose stride is its kernel is a linear layer on the flattened patch.
    kernel = (config.in_channels, config.temporal_patch_size, config.patch_size, config.patch_size)
    yield "embed.weight", visual.read("patch_embed.proj.weight", width, *kernel).flatten(1)

    group = width * config.spatial_merge_size**2
    yield from visual.whole("merger_norm", "merger.ln_q", width)
    yield from visual.mlp(
        "merger", "merger.mlp.0", "merger.mlp.2", group, shard.split(group), config.out_hidden_size
    )
    for index in range(config.depth):
        block = visual.within(f"blocks.{index}", f"blocks.{index}")
        yield from block.whole("attention_norm", "norm1", width)
        yield from block.columns("qkv", {f"attn.{name}": heads for name in "qkv"}, width, bias=True)
        yield from block.rows("out", "attn.proj", heads, width, bias=True)
        yield from block.whole("mlp_norm", "norm2", width)
        yield from block.gated_mlp(width, shard.split(config.intermediate_size), bias=True)
