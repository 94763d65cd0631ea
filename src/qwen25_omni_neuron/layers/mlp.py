"""The two feed-forward blocks, split across ranks by their inner width."""

import torch.nn.functional as F
from torch import Tensor, nn

from qwen25_omni_neuron.layers.collectives import Collectives
from qwen25_omni_neuron.layers.linear import Activation, Linear, RowLinear


class GatedMLP(nn.Module):
    def __init__(self, width: int, inner: int, collectives: Collectives, *, bias: bool) -> None:
        super().__init__()
        inner = collectives.shard.split(inner).width
        self.gate_up = Linear(width, 2 * inner, bias=bias)
        self.down = RowLinear(inner, width, collectives, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


class MLP(nn.Module):
    def __init__(
        self, inputs: int, inner: int, outputs: int, collectives: Collectives, activation: Activation
    ) -> None:
        super().__init__()
        inner = collectives.shard.split(inner).width
        self.up = Linear(inputs, inner, bias=True, activation=activation)
        self.down = RowLinear(inner, outputs, collectives, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.up(x))
