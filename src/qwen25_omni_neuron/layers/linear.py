"""Linear layers and feed-forward blocks. A layer split across ranks by output is a narrower `Linear`."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qwen25_omni_neuron.layers.collectives import Collectives

Activation = Literal["none", "gelu", "gelu_tanh"]


def activate(x: Tensor, activation: Activation) -> Tensor:
    """Applies the activation in float32, and returns `x`'s dtype."""
    if activation == "none":
        return x
    # Importing the Neuron SDK replaces F.gelu with a hardware operation, so it is looked up at each call.
    # The replacement has been known to refuse the tanh form, which therefore goes to ATen directly.
    wide = x.float()
    result = F.gelu(wide) if activation == "gelu" else torch.ops.aten.gelu(wide, approximate="tanh")
    return result.to(x.dtype)


def weight(*shape: int) -> nn.Parameter:
    """A parameter that a back end fills at load."""
    return nn.Parameter(torch.empty(shape), requires_grad=False)


class Linear(nn.Module):
    """A linear layer and its activation. A back end may swap it for a faster one with the same result."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool, activation: Activation = "none") -> None:
        super().__init__()
        self.weight = weight(outputs, inputs)
        self.bias = weight(outputs) if bias else None
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return activate(F.linear(x.to(self.weight.dtype), self.weight, self.bias), self.activation)


class RowLinear(nn.Module):
    """A linear layer split by input. The ranks' sums are added in float32, and the bias is added once."""

    def __init__(self, inputs: int, outputs: int, collectives: Collectives, *, bias: bool) -> None:
        super().__init__()
        self.part = Linear(inputs, outputs, bias=False)
        self.bias = weight(outputs) if bias else None
        self.collectives = collectives

    def forward(self, x: Tensor) -> Tensor:
        part = self.part(x)
        total = self.collectives.all_reduce(part.float())
        if self.bias is not None:
            total = total + self.bias.float()
        return total.to(part.dtype)


class GatedMLP(nn.Module):
    """Qwen2's feed-forward block (SwiGLU), split across ranks by its inner width."""

    def __init__(self, width: int, inner: int, collectives: Collectives, *, bias: bool) -> None:
        super().__init__()
        inner = collectives.shard.split(inner).width
        self.gate_up = Linear(width, 2 * inner, bias=bias)
        self.down = RowLinear(inner, width, collectives, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


class MLP(nn.Module):
    """Two linear layers with an activation between, split across ranks by the inner width."""

    def __init__(
        self, inputs: int, inner: int, outputs: int, collectives: Collectives, activation: Activation
    ) -> None:
        super().__init__()
        inner = collectives.shard.split(inner).width
        self.up = Linear(inputs, inner, bias=True, activation=activation)
        self.down = RowLinear(inner, outputs, collectives, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.up(x))
