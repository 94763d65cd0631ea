"""Attention within a call, for the encoders and the DiT."""

import torch
from torch import Tensor, nn

# Finite, so that a row with nothing to see (padding) gives numbers and not NaN.
MASKED = -1e30


def attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
    """Over [batch, heads, length, head size]. `visible` is boolean and broadcasts to the scores.

    Spelled out because PyTorch's own, once traced, does its matmuls in float32.
    """
    scores = (query @ key.transpose(-1, -2)).float() * query.shape[-1] ** -0.5
    scores = torch.where(visible, scores, torch.full_like(scores, MASKED))
    return scores.softmax(-1).to(value.dtype) @ value


class Attention(nn.Module):
    """A primitive: a back end may swap it for a faster one with the same result."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
        """From [batch, length, heads, head size] to [batch, length, heads * head size].

        `visible` is [batch, queries or 1, keys].
        """
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        return self.attend(query, key, value, visible[:, None]).transpose(1, 2).flatten(2)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
        return attend(query, key, value, visible)
