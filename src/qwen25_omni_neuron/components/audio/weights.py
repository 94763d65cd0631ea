"""The audio encoder's tensors."""

import math

import torch
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import NamedTensors
from qwen25_omni_neuron.checkpoint.config import AudioConfig
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.checkpoint.tensors import Tensors
from qwen25_omni_neuron.components.audio.graph import KERNEL
from qwen25_omni_neuron.components.conversion import Converter

# The reference never reads these: the markers around a clip use the Thinker's own embeddings.
# An encoder's fingerprint leaves them out, so a change here would make saved embeddings unusable.
UNUSED_TENSORS = {"thinker.audio_tower.audio_bos_eos_token.weight"}


def rank_weights(config: AudioConfig, tensors: Tensors, shard: Shard) -> NamedTensors:
    """Yields one rank's parameters of `AudioEncoder`."""
    tower = Converter(tensors, "thinker.audio_tower.")
    width, heads = config.d_model, shard.split(config.encoder_attention_heads, config.head_dim)
    for name, channels in (("conv1", config.num_mel_bins), ("conv2", width)):
        kernel = tower.read(f"{name}.weight", width, channels, KERNEL)
        yield f"{name}.weight", kernel.transpose(1, 2).flatten(1)
        yield f"{name}.bias", tower.read(f"{name}.bias", width)
    yield "positions", _sinusoids(config.n_window, width)
    yield from tower.whole("norm", "ln_post", width, bias=True)
    yield from tower.whole("projection", "proj", config.output_dim, width, bias=True)
    for index in range(config.encoder_layers):
        layer = tower.within(f"layers.{index}", f"layers.{index}")
        qkv = {f"self_attn.{name}_proj": heads for name in "qkv"}
        yield from layer.whole("attention_norm", "self_attn_layer_norm", width, bias=True)
        yield from layer.columns("qkv", qkv, width, bias=True, unbiased="self_attn.k_proj")
        yield from layer.rows("out", "self_attn.out_proj", heads, width, bias=True)
        yield from layer.whole("mlp_norm", "final_layer_norm", width, bias=True)
        yield from layer.mlp("mlp", "fc1", "fc2", width, shard.split(config.encoder_ffn_dim), width)


def _sinusoids(rows: int, width: int) -> Tensor:
    half = width // 2
    angles = torch.arange(rows)[:, None] * torch.exp(-math.log(10000) / (half - 1) * torch.arange(half))
    return torch.cat([angles.sin(), angles.cos()], dim=1)
