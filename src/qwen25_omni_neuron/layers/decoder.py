"""The Qwen2 decoder that the Thinker and the Talker share."""

import torch
from torch import Tensor, nn

from qwen25_omni_neuron.checkpoint.config import DecoderConfig
from qwen25_omni_neuron.layers.collectives import Collectives
from qwen25_omni_neuron.layers.kv_cache import CacheAccess, CachedAttention, CacheSize
from qwen25_omni_neuron.layers.linear import GatedMLP, Linear, RowLinear
from qwen25_omni_neuron.layers.norm import RMSNorm
from qwen25_omni_neuron.layers.rotary import rotate


class DecoderLayer(nn.Module):
    """One Qwen2 layer: attention over the KV cache, then a gated MLP."""

    def __init__(self, config: DecoderConfig, cache: CacheSize, collectives: Collectives) -> None:
        super().__init__()
        width, self.head_dim = config.hidden_size, config.head_dim
        queries, kv = collectives.shard.split_heads(
            config.num_attention_heads, config.num_key_value_heads, config.head_dim
        )
        self.heads, self.kv_heads = len(queries.units), len(kv.units)
        self.attention_norm = RMSNorm(width, config.rms_norm_eps)
        self.qkv = Linear(width, queries.width + 2 * kv.width, bias=True)
        self.attention = CachedAttention(self.kv_heads, config.head_dim, cache)
        self.out = RowLinear(queries.width, width, collectives, bias=False)
        self.mlp_norm = RMSNorm(width, config.rms_norm_eps)
        self.mlp = GatedMLP(width, config.intermediate_size, collectives, bias=False)

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, access: CacheAccess) -> Tensor:
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(-1, (-1, self.head_dim))
        # Not `split`: with a list of sizes, it returns wrong data under Neuron's tracer.
        query_key, value = qkv.tensor_split([self.heads + self.kv_heads], dim=2)
        query, key = rotate(query_key, cos, sin).tensor_split([self.heads], dim=2)
        hidden = hidden + self.out(self.attention(query, key, value, access))
        return hidden + self.mlp(self.mlp_norm(hidden))


class Decoder(nn.Module):
    """The layers and the output head. Prefill and decode differ only in the shapes of their inputs."""

    def __init__(
        self, config: DecoderConfig, dtype: torch.dtype, cache: CacheSize, collectives: Collectives
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            DecoderLayer(config, cache, collectives) for _ in range(config.num_hidden_layers)
        )
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.head = Linear(config.hidden_size, collectives.shard.split(config.vocab_size).width, bias=False)
        self.vocab_size, self.collectives = config.vocab_size, collectives
        self.to(dtype)

    def decode(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, access: CacheAccess, last_rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The logits at `last_rows` of the flattened batch, and the normed hidden state of all its rows."""
        cos, sin = cos[:, :, None], sin[:, :, None]
        for layer in self.layers:
            hidden = layer(hidden, cos, sin, access)
        hidden = self.norm(hidden).flatten(0, 1)
        logits = self.head(hidden.index_select(0, last_rows))
        return self.collectives.all_gather(logits)[:, : self.vocab_size], hidden
