"""The DiT's tensors. Whatever depends on the solver's time alone, or on a code alone, becomes a table."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import NamedTensors
from qwen25_omni_neuron.checkpoint.config import DitConfig
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.checkpoint.tensors import Tensors
from qwen25_omni_neuron.components.conversion import Converter
from qwen25_omni_neuron.components.dit import solver
from qwen25_omni_neuron.components.dit.graph import ROTARY_BLOCKS
from qwen25_omni_neuron.components.dit.speaker import speaker_layers
from qwen25_omni_neuron.layers import rotary

PREFIX = "token2wav.code2wav_dit_model."
TIME_FEATURES = 256


def rank_weights(config: DitConfig, tensors: Tensors, shard: Shard) -> NamedTensors:
    """Yields one rank's parameters of `Dit`. Only the rank's own number differs between ranks."""
    dit = Converter(tensors, PREFIX)
    width, heads = config.hidden_size, Shard().split(config.num_attention_heads, config.head_dim)
    yield "rank", torch.tensor([float(shard.rank)])
    of_state, _, of_code, _ = _input_projection(config, dit)
    yield "state_projection.weight", of_state
    codes = dit.read("text_embed.codec_embed.weight", config.num_codes, config.emb_dim)
    yield "code_table", codes.float() @ of_code.T

    time = _time_features(dit, width)
    for index in range(config.num_hidden_layers):
        layer = dit.within(f"layers.{index}", f"transformer_blocks.{index}")
        yield f"layers.{index}.modulation", _modulation(layer, "attn_norm", time, is_scale=(0, 1, 0, 0, 1, 0))
        qkv = {f"attn.to_{name}": heads for name in "qkv"}
        for name, fused in layer.columns("qkv", qkv, width, bias=True):
            yield name, _pairs_to_halves(fused, config.head_dim)
        yield from layer.whole("out", "attn.to_out.0", width, heads.width, bias=True)
        yield from layer.whole("up", "ff.ff.0", config.ff_mult * width, width, bias=True)
        yield from layer.whole("down", "ff.ff.3", width, config.ff_mult * width, bias=True)
    yield "modulation", _modulation(dit, "norm_out", time, is_scale=(1, 0))
    yield from dit.whole("projection", "proj_out", config.mel_dim, width, bias=True)
    # The frequencies are read and not computed, because the file has them rounded.
    frequencies = dit.read("rotary_embed.inv_freq", config.head_dim // 2).float()
    frames = torch.arange(ROTARY_BLOCKS * config.block_size, device=frequencies.device) - config.block_size
    cos, sin = rotary.tables(frames.view(ROTARY_BLOCKS, -1, 1) * frequencies)
    yield "cos", cos
    yield "sin", sin


def host_weights(config: DitConfig, tensors: Tensors) -> NamedTensors:
    """Yields the speaker encoder, and the voice's share of the input projection."""
    dit = Converter(tensors, PREFIX)
    _, of_reference, _, of_embedding = _input_projection(config, dit)
    yield "voice.weight", torch.cat([of_reference, of_embedding], dim=1)
    yield "voice.bias", _copy(dit.read("input_embed.proj.bias", config.hidden_size))
    for name, shape in speaker_layers(config).items():
        yield f"{name}.weight", _copy(dit.read(f"input_embed.spk_encoder.{name}.weight", *shape))
        yield f"{name}.bias", _copy(dit.read(f"input_embed.spk_encoder.{name}.bias", shape[0]))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32, copy=True)


def _input_projection(config: DitConfig, dit: Converter) -> tuple[Tensor, ...]:
    """Its columns for the state, the reference mel's features, the code and the speaker embedding."""
    widths = [config.mel_dim, config.enc_dim, config.emb_dim, config.enc_emb_dim]
    return dit.read("input_embed.proj.weight", config.hidden_size, sum(widths)).float().split(widths, dim=1)


def _linear(model: Converter, name: str, x: Tensor, outputs: int) -> Tensor:
    weight = model.read(f"{name}.weight", outputs, x.shape[-1]).float()
    return F.linear(x.to(weight.device), weight, model.read(f"{name}.bias", outputs).float())


def _time_features(dit: Converter, width: int) -> Tensor:
    half = TIME_FEATURES // 2
    angles = 1000 * solver.times()[:, None] * torch.exp(torch.arange(half) * -(math.log(10000) / (half - 1)))
    hidden = _linear(dit, "time_embed.time_mlp.0", torch.cat([angles.sin(), angles.cos()], dim=1), width)
    return F.silu(_linear(dit, "time_embed.time_mlp.2", F.silu(hidden), width))


def _modulation(model: Converter, name: str, time: Tensor, is_scale: tuple[int, ...]) -> Tensor:
    """[times, parts, width]. A scale applies as 1 + scale, so the 1 is added here."""
    parts = _linear(model, f"{name}.linear", time, len(is_scale) * time.shape[-1])
    return parts.unflatten(1, (len(is_scale), -1)) + parts.new_tensor(is_scale)[:, None]


def _pairs_to_halves(qkv: Tensor, head_dim: int) -> Tensor:
    """The reference turns adjacent pairs, and `layers.rotary` turns (i, i + half).

    Reordering the rows of queries and keys alike changes no score.
    """
    query_key, value = qkv.split(2 * len(qkv) // 3)
    return torch.cat([query_key.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2), value])
