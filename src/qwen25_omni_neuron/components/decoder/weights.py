"""Hugging Face's Qwen2 names to those of `layers.decoder`."""

from qwen25_omni_neuron.backends.protocol import NamedTensors
from qwen25_omni_neuron.checkpoint.config import DecoderConfig
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.components.conversion import Converter


def decoder_weights(config: DecoderConfig, model: Converter, head: str, shard: Shard) -> NamedTensors:
    width = config.hidden_size
    queries, kv = shard.split_heads(config.num_attention_heads, config.num_key_value_heads, config.head_dim)
    # The largest tensor goes first, while there is most room for its temporary copies.
    yield from model.columns("head", {head: shard.split(config.vocab_size)}, width, bias=False)
    yield from model.whole("norm", "model.norm", width)
    for index in range(config.num_hidden_layers):
        layer = model.within(f"layers.{index}", f"model.layers.{index}")
        qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        yield from layer.whole("attention_norm", "input_layernorm", width)
        yield from layer.columns("qkv", qkv, width, bias=True)
        yield from layer.rows("out", "self_attn.o_proj", queries, width, bias=False)
        yield from layer.whole("mlp_norm", "post_attention_layernorm", width)
        yield from layer.gated_mlp(width, shard.split(config.intermediate_size), bias=False)
