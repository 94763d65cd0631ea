"""The DiT's graph: a solver step, with both guidance halves, on a few tiles of 24-frame blocks.

A frame attends within its block. A few layers also see the block before, and one the block after. So a
tile needs only its left context, the inputs that the block before it gave to the look-back layers, and all
but its last block come out exact. For the same reason the ranks split the rows, not the weights, and
meet only before those few layers.
"""

from collections.abc import Iterable
from functools import cache
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qwen25_omni_neuron.checkpoint.config import DitConfig
from qwen25_omni_neuron.components.dit.context import store_shape
from qwen25_omni_neuron.components.dit.rows import Reach, Rows
from qwen25_omni_neuron.components.dit.solver import TIMES
from qwen25_omni_neuron.layers.attention import Attention
from qwen25_omni_neuron.layers.collectives import Collectives
from qwen25_omni_neuron.layers.linear import Linear, weight
from qwen25_omni_neuron.layers.rotary import FirstHeadRotary
from qwen25_omni_neuron.layers.row_store import RowStore

VERSION = 5
GUIDANCE = 0.5
ROTARY_BLOCKS = 512  # in the rotary tables, which begin a block before the speech.


def _modulated(hidden: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(hidden, hidden.shape[-1:], eps=1e-6), scale)


def _at(modulation: Tensor, times: Tensor) -> tuple[Tensor, ...]:
    """The parts of a modulation at each row's time, each [rows, 1, width]."""
    return modulation.index_select(0, times)[:, :, None].unbind(1)


class DitLayer(nn.Module):
    """One transformer layer, whose norms are scaled and shifted by each row's solver time."""

    def __init__(self, config: DitConfig, index: int, dtype: torch.dtype) -> None:
        super().__init__()
        width, self.head_dim, self.dtype = config.hidden_size, config.head_dim, dtype
        heads, inner = config.num_attention_heads * config.head_dim, config.ff_mult * width
        self.behind = int(index in config.look_backward_layers)
        self.ahead = int(index in config.look_ahead_layers)
        # Only the matmuls take `dtype`. The residual stream stays in float32 through all 36 evaluations.
        self.modulation = weight(TIMES, 6, width)
        self.qkv = Linear(width, 3 * heads, bias=True).to(dtype)
        self.rotary = FirstHeadRotary()
        self.attention = Attention()
        self.out = Linear(heads, width, bias=True).to(dtype)
        self.up = Linear(width, inner, bias=True, activation="gelu_tanh").to(dtype)
        self.down = Linear(inner, width, bias=True).to(dtype)

    def normed(self, hidden: Tensor, times: Tensor) -> Tensor:
        """The attention's input, for rows of [frames, width]."""
        shift, scale, *_ = _at(self.modulation, times)
        return _modulated(hidden, scale, shift).to(self.dtype)

    def forward(self, hidden: Tensor, times: Tensor, normed: Tensor, reach: Reach) -> Tensor:
        """`hidden` and `times` are the rank's own rows, and `normed` is all that they reach."""
        query, key, value = self.qkv(normed).unflatten(-1, (3, -1, self.head_dim)).unbind(2)
        query, key = self.rotary(query, reach.cos, reach.sin), self.rotary(key, reach.cos, reach.sin)
        if self.behind or self.ahead:
            key, value = (
                x.index_select(0, reach.neighbours).view(len(hidden), -1, *x.shape[2:]) for x in (key, value)
            )
        *_, gate, mlp_shift, mlp_scale, mlp_gate = _at(self.modulation, times)
        mixed = self.attention(query[reach.own], key, value, reach.visible)
        hidden = torch.addcmul(hidden, gate, self.out(mixed).float())
        fed = self.down(self.up(_modulated(hidden, mlp_scale, mlp_shift)))
        return torch.addcmul(hidden, mlp_gate, fed.float())


class Dit(nn.Module):
    """Moves a noisy mel towards speech. Every rank has all the weights."""

    def __init__(self, config: DitConfig, dtype: torch.dtype, collectives: Collectives) -> None:
        super().__init__()
        self.repeats, self.collectives = config.repeats, collectives
        self.rank = weight(1)
        self.state_projection = Linear(config.mel_dim, config.hidden_size, bias=False)
        self.code_table = weight(config.num_codes, config.hidden_size)
        self.layers = nn.ModuleList(
            DitLayer(config, index, dtype) for index in range(config.num_hidden_layers)
        )
        self.modulation = weight(TIMES, 2, config.hidden_size)
        self.projection = Linear(config.hidden_size, config.mel_dim, bias=True)
        self.cos, self.sin = (weight(ROTARY_BLOCKS, config.block_size, config.head_dim) for _ in range(2))
        self.contexts = RowStore(*store_shape(config), dtype=dtype)

    def forward(
        self,
        state: Tensor,
        codes: Tensor,
        tile: Tensor,
        positions: Tensor,
        present: Tensor,
        speaker: Tensor,
        times: Tensor,
        weights: Tensor,
        context_rows: Tensor,
        last_finished: Tensor,
    ) -> tuple[Tensor]:
        """Returns the step's change to `state`.

        Each tile reads its left context from `context_rows`, and leaves its block `last_finished` there.

        The first three inputs have a row for each block, and the last five have one for each tile. The two
        between have both: the blocks, then the block before each tile. `times` and `weights` are those of
        a `SolverStep`.
        """
        cos, sin = self.cos.index_select(0, positions), self.sin.index_select(0, positions)
        stored = self.contexts.read(context_rows.flatten()).unflatten(0, context_rows.shape)
        # A tile with nothing before it gets zeros, because a mask would not stop another request's NaN.
        has_context = (present[len(state) :, 0] != 0).view(-1, 1, 1, 1, 1, 1)
        contexts = torch.where(has_context, stored, torch.zeros_like(stored))
        rows = Rows(self.rank, tile, cos, sin, present, self.collectives)
        # The unguided half gets code 0 throughout.
        code_rows = F.embedding(torch.stack([codes, torch.zeros_like(codes)]), self.code_table)
        condition = code_rows + speaker.index_select(0, tile).transpose(0, 1)[:, :, None]
        times = times.index_select(0, torch.cat([tile, tile]))
        weights = weights.index_select(0, tile)[..., None, None]
        leaving = torch.cat([last_finished, last_finished + len(state)])

        change, velocities, left = torch.zeros_like(state), [], []
        for index in range(times.shape[1]):
            projected = self.state_projection(state + change).unflatten(1, (-1, self.repeats))
            all_rows = (projected + condition[:, :, :, None]).view(2 * len(state), state.shape[1], -1)
            velocity, context = self._velocity(all_rows, times[:, index], rows, contexts[:, index], leaving)
            velocities.append(velocity)
            left.append(context)
            change = (weights[:, index, : index + 1] * torch.stack(velocities, 1)).sum(1)
        self.contexts.write(context_rows.flatten(), torch.stack(left, 1).flatten(0, 1))
        return (change,)

    def _velocity(
        self, all_rows: Tensor, times: Tensor, rows: Rows, context: Tensor, leaving: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns one guided velocity, and the next tiles' left context, taken from the rows `leaving`."""
        hidden, own_times = rows.own(all_rows), rows.own(times)
        reach_of, left = cache(rows.reach), list[Tensor]()
        for index, layer in enumerate(cast(Iterable[DitLayer], self.layers)):
            reach = reach_of(layer.behind, layer.ahead)
            if layer.behind or layer.ahead:
                normed = layer.normed(rows.gathered(hidden) if index else all_rows, times)
                if layer.behind:
                    inherited = context[:, len(left)].transpose(0, 1).flatten(0, 1)
                    left.append(normed.index_select(0, leaving).unflatten(0, (2, -1)).transpose(0, 1))
                    normed = torch.cat([normed, inherited])
                normed = normed.index_select(0, reach.sources)
            else:
                normed = layer.normed(hidden, own_times)
            hidden = layer(hidden, own_times, normed, reach)
        scale, shift = _at(self.modulation, own_times)
        guided, unguided = rows.gathered(self.projection(_modulated(hidden, scale, shift))).chunk(2)
        return guided + GUIDANCE * (guided - unguided), torch.stack(left, 1) if left else context
