"""Normalisation, with the reference's order of rounding."""

import torch
from torch import Tensor, nn

from qwen25_omni_neuron.layers.linear import weight


class RMSNorm(nn.Module):
    """Divides each row by its root mean square in float32, then applies the weight."""

    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = weight(width)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        normed = wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + self.eps)
        return self.weight * normed.to(x.dtype)
