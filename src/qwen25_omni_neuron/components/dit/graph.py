"""The DiT's graph: one velocity evaluation, with both guidance halves, on a tile of 24-frame blocks.

A frame attends within its block. A few layers also see the block before, and one the block after. So a
tile needs only its "edges", the inputs that the block before it gave to the look-back layers, and all
but its last block come out exact.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qwen25_omni_neuron.checkpoint.config import DitConfig
from qwen25_omni_neuron.components.dit.solver import TIMES
from qwen25_omni_neuron.layers.attention import Attention, visible_keys
from qwen25_omni_neuron.layers.collectives import Collectives
from qwen25_omni_neuron.layers.linear import MLP, Linear, RowLinear, weight
from qwen25_omni_neuron.layers.rotary import FirstHeadRotary

VERSION = 2
GUIDANCE = 0.5


def _modulated(hidden: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(hidden, hidden.shape[-1:], scale, shift, eps=1e-6)


class DitLayer(nn.Module):
    """One transformer layer, whose norms are scaled and shifted by the solver's time."""

    def __init__(self, config: DitConfig, index: int, dtype: torch.dtype, collectives: Collectives) -> None:
        super().__init__()
        width, self.head_dim = config.hidden_size, config.head_dim
        heads = collectives.shard.split(config.num_attention_heads, config.head_dim)
        self.behind = int(index in config.look_backward_layers)
        self.ahead = int(index in config.look_ahead_layers)
        # Only the matmuls take `dtype`. The residual stream stays in float32 through all 36 evaluations.
        self.modulation = weight(TIMES, 6, width)
        self.qkv = Linear(width, 3 * heads.width, bias=True).to(dtype)
        self.rotary = FirstHeadRotary()
        self.attention = Attention()
        self.out = RowLinear(heads.width, width, collectives, bias=True).to(dtype)
        self.mlp = MLP(width, config.ff_mult * width, width, collectives, "gelu_tanh").to(dtype)

    def forward(
        self, hidden: Tensor, edge: Tensor | None, time: Tensor, cos: Tensor, sin: Tensor, present: Tensor
    ) -> Tensor:
        """`hidden` is [2, blocks, frames, width]. The tables and `present` start one block earlier."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation.index_select(0, time)[0].unbind()
        first = 1 - self.behind
        seen = hidden if edge is None else torch.cat([edge[:, None], hidden], dim=1)
        mixed = self._attend(_modulated(seen, scale, shift), cos[first:], sin[first:], present[first:])
        hidden = torch.addcmul(hidden, gate, self.out(mixed).float())
        return torch.addcmul(hidden, mlp_gate, self.mlp(_modulated(hidden, mlp_scale, mlp_shift)).float())

    def _attend(self, normed: Tensor, cos: Tensor, sin: Tensor, present: Tensor) -> Tensor:
        qkv = self.qkv(normed).unflatten(-1, (3, -1, self.head_dim))
        query, key, value = qkv.unbind(3)
        query, key = self.rotary(query, cos, sin), self.rotary(key, cos, sin)
        query = query[:, self.behind :].flatten(0, 1)
        key, value, present = (self._in_reach(x) for x in (key, value, present.expand(2, -1, -1)))
        return self.attention(query, key, value, visible_keys(present[:, None])).unflatten(0, (2, -1))

    def _in_reach(self, blocks: Tensor) -> Tensor:
        """For each block of the tile, the frames that it sees: [2 * blocks, frames in reach, ...]."""
        count = blocks.shape[1] - self.behind
        if self.ahead:
            blocks = torch.cat([blocks, torch.zeros_like(blocks[:, :1])], dim=1)
        if self.behind or self.ahead:
            blocks = torch.cat(
                [blocks[:, at : at + count] for at in range(self.behind + 1 + self.ahead)], dim=2
            )
        return blocks.flatten(0, 1)


class Dit(nn.Module):
    """Predicts the velocity that moves a noisy mel towards speech."""

    def __init__(self, config: DitConfig, dtype: torch.dtype, collectives: Collectives) -> None:
        super().__init__()
        self.block_size, self.repeats = config.block_size, config.repeats
        self.state_projection = Linear(config.mel_dim, config.hidden_size, bias=False)
        self.code_table = weight(config.num_codes, config.hidden_size)
        self.owns_first_head = weight(1)  # 1 on the rank that has head 0, the only one with rotary positions
        self.layers = nn.ModuleList(
            DitLayer(config, index, dtype, collectives) for index in range(config.num_hidden_layers)
        )
        self.modulation = weight(TIMES, 2, config.hidden_size)
        self.projection = Linear(config.hidden_size, config.mel_dim, bias=True)

    def forward(
        self,
        state: Tensor,
        codes: Tensor,
        speaker: Tensor,
        time: Tensor,
        cos: Tensor,
        sin: Tensor,
        present: Tensor,
        edges: Tensor,
        last_finished: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The guided velocity, and the edges that block `last_finished` leaves for the next tile."""
        # The unguided half gets code 0 throughout.
        both_halves = torch.stack([codes, torch.zeros_like(codes)])
        code_rows = F.embedding(both_halves, self.code_table) + speaker[:, None]
        hidden = self.state_projection(state).unflatten(0, (-1, self.repeats)) + code_rows[:, :, None]
        hidden = hidden.reshape(2, -1, self.block_size, hidden.shape[-1])

        cos = (cos * self.owns_first_head + (1 - self.owns_first_head))[:, :, None]
        sin = (sin * self.owns_first_head)[:, :, None]
        next_edges: list[Tensor] = []
        for layer in self.layers:
            edge = None
            if layer.behind:
                edge = edges[len(next_edges)]
                next_edges.append(hidden.index_select(1, last_finished)[:, 0])
            hidden = layer(hidden, edge, time, cos, sin, present)

        scale, shift = self.modulation.index_select(0, time)[0].unbind()
        guided, unguided = self.projection(_modulated(hidden, scale, shift)).flatten(1, 2).unbind()
        return guided + GUIDANCE * (guided - unguided), torch.stack(next_edges) if next_edges else edges


def edges_shape(config: DitConfig) -> tuple[int, ...]:
    """The shape of what one tile hands to the next: a block for each look-back layer and guidance half."""
    return len(config.look_backward_layers), 2, config.block_size, config.hidden_size


def bucket_name(blocks: int) -> str:
    """The name of the graph for this many blocks."""
    return f"blocks_{blocks}"
