"""Rotary positions. The host makes the tables, and a graph only applies them."""

import torch
from torch import Tensor, nn


def frequencies(width: int, base: float) -> Tensor:
    """The angle by which each pair of values turns from one position to the next."""
    return 1.0 / base ** (torch.arange(0, width, 2, dtype=torch.float32) / width)


def tables(angles: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """Cosines and sines, [..., head size], for float32 `angles` of [..., half the head size]."""
    cos, sin = angles.cos(), angles.sin()
    # The sign of the rotation lives in the table, which saves each layer a negation.
    return torch.cat([cos, cos], -1).to(dtype), torch.cat([-sin, sin], -1).to(dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns each pair (i, i + half) of the last dimension, in the tables' precision."""
    wide = x.to(cos.dtype)
    first, second = wide.chunk(2, dim=-1)
    return (wide * cos + torch.cat([second, first], -1) * sin).to(x.dtype)


class FirstHeadRotary(nn.Module):
    """Rotates only head 0 of [..., heads, head size]. A back end may swap it, so do not reuse `x`."""

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return torch.cat([rotate(x[..., :1, :], cos, sin), x[..., 1:, :]], dim=-2)
