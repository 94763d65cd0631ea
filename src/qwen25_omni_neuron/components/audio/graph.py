"""The audio encoder's graph: a batch of independent 200-frame chunks in; 50 embeddings for each out."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qwen25_omni_neuron.checkpoint.config import AudioConfig
from qwen25_omni_neuron.layers.attention import Attention, visible_keys
from qwen25_omni_neuron.layers.collectives import Collectives
from qwen25_omni_neuron.layers.linear import MLP, Linear, RowLinear, weight

VERSION = 2
KERNEL = 3


class AudioLayer(nn.Module):
    """One transformer layer. A frame attends within its own chunk."""

    def __init__(self, config: AudioConfig, collectives: Collectives) -> None:
        super().__init__()
        width, self.head_dim = config.d_model, config.head_dim
        heads = collectives.shard.split(config.encoder_attention_heads, config.head_dim)
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = Linear(width, 3 * heads.width, bias=True)
        self.attention = Attention()
        self.out = RowLinear(heads.width, width, collectives, bias=True)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = MLP(width, config.encoder_ffn_dim, width, collectives, "gelu")

    def forward(self, hidden: Tensor, visible: Tensor) -> Tensor:
        query, key, value = (
            self.qkv(self.attention_norm(hidden)).unflatten(-1, (3, -1, self.head_dim)).unbind(2)
        )
        hidden = hidden + self.out(self.attention(query, key, value, visible))
        return hidden + self.mlp(self.mlp_norm(hidden))


class AudioEncoder(nn.Module):
    """Two convolutions, the transformer layers, and a projection to the Thinker's width."""

    def __init__(self, config: AudioConfig, dtype: torch.dtype, collectives: Collectives) -> None:
        super().__init__()
        width = config.d_model
        self.conv1 = Linear(KERNEL * config.num_mel_bins, width, bias=True, activation="gelu")
        self.conv2 = Linear(KERNEL * width, width, bias=True, activation="gelu")
        self.positions = weight(config.n_window, width)
        self.layers = nn.ModuleList(AudioLayer(config, collectives) for _ in range(config.encoder_layers))
        self.norm = nn.LayerNorm(width)
        self.projection = Linear(width, config.output_dim, bias=True)
        self.to(dtype)

    def forward(self, features: Tensor, present: Tensor) -> tuple[Tensor]:
        """`present` is [chunks, frames]: 1 for a real frame, 0 for padding."""
        # The second convolution must see zeros past the end, as it does at a chunk's edge.
        hidden = self.conv1(_with_neighbours(features)) * present[..., None].to(features.dtype)
        hidden = self.conv2(_pairs(_with_neighbours(hidden))[:, :, 0]) + self.positions
        visible = visible_keys(_pairs(present)[:, None, :, 0])
        for layer in self.layers:
            hidden = layer(hidden, visible)
        return (self.projection(self.norm(_pairs(hidden).mean(2))),)


def _with_neighbours(frames: Tensor) -> Tensor:
    """Each frame between the one before and the one after, which makes a convolution a linear layer."""
    padded = F.pad(frames, (0, 0, 1, 1))
    return torch.cat([padded[:, :-2], frames, padded[:, 2:]], dim=-1)


def _pairs(frames: Tensor) -> Tensor:
    return frames.unflatten(1, (-1, 2))


def bucket_name(chunks: int) -> str:
    """The name of the graph for this many chunks."""
    return f"chunks_{chunks}"
