"""The vision encoder's graph: patches in window order in; one embedding for each 2 x 2 group out."""

import torch
from torch import Tensor, nn

from qwen25_omni_neuron.checkpoint.config import VisionConfig
from qwen25_omni_neuron.layers.attention import Attention
from qwen25_omni_neuron.layers.collectives import Collectives
from qwen25_omni_neuron.layers.linear import MLP, GatedMLP, Linear, RowLinear
from qwen25_omni_neuron.layers.norm import RMSNorm
from qwen25_omni_neuron.layers.rotary import rotate

VERSION = 2
QUERIES_AT_ONCE = 2048  # bounds the scores of a full-attention block, which grow with the square


class VisionBlock(nn.Module):
    """One transformer block. A patch attends within its window, or else within its frame pair."""

    def __init__(self, config: VisionConfig, windowed: bool, collectives: Collectives) -> None:
        super().__init__()
        width, self.head_dim = config.hidden_size, config.head_dim
        heads = collectives.shard.split(config.num_heads, config.head_dim)
        self.window = config.window_side**2 if windowed else None
        self.attention_norm = RMSNorm(width)
        self.qkv = Linear(width, 3 * heads.width, bias=True)
        self.attention = Attention()
        self.out = RowLinear(heads.width, width, collectives, bias=True)
        self.mlp_norm = RMSNorm(width)
        self.mlp = GatedMLP(width, config.intermediate_size, collectives, bias=True)

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, segments: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(-1, (3, -1, self.head_dim))
        query, key, value = rotate(qkv[:, 0], cos, sin), rotate(qkv[:, 1], cos, sin), qkv[:, 2]
        reach = self.window or len(hidden)
        query, key, value, segments = (x.unflatten(0, (-1, reach)) for x in (query, key, value, segments))
        mixed = [
            self.attention(queries, key, value, own[:, :, None] == segments[:, None, :])
            for queries, own in zip(
                query.split(QUERIES_AT_ONCE, 1), segments.split(QUERIES_AT_ONCE, 1), strict=True
            )
        ]
        hidden = hidden + self.out(torch.cat(mixed, 1).flatten(0, 1))
        return hidden + self.mlp(self.mlp_norm(hidden))


class VisionEncoder(nn.Module):
    """The transformer blocks, and an MLP that merges each group of patches into one embedding."""

    def __init__(self, config: VisionConfig, dtype: torch.dtype, collectives: Collectives) -> None:
        super().__init__()
        self.group_width = config.hidden_size * config.spatial_merge_size**2
        self.embed = Linear(config.patch_values, config.hidden_size, bias=False)
        self.blocks = nn.ModuleList(
            VisionBlock(config, index not in config.fullatt_block_indexes, collectives)
            for index in range(config.depth)
        )
        self.merger_norm = RMSNorm(config.hidden_size)
        self.merger = MLP(self.group_width, self.group_width, config.out_hidden_size, collectives, "gelu")
        self.to(dtype)

    def forward(self, patches: Tensor, cos: Tensor, sin: Tensor, segments: Tensor) -> tuple[Tensor]:
        """A patch sees those with its segment id: one id for each frame pair, and one for padding."""
        hidden = self.embed(patches)
        for block in self.blocks:
            hidden = block(hidden, cos[:, None], sin[:, None], segments)
        return (self.merger(self.merger_norm(hidden).reshape(-1, self.group_width)),)


def bucket_name(patches: int) -> str:
    """The name of the graph for this many patches."""
    return f"patches_{patches}"
