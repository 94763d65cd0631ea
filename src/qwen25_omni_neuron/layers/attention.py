"""Attention within a call, for the encoders and the DiT."""

import torch
from torch import Tensor, nn

MASKED = -1e30  # finite, so that subtracting one masked score from another gives no NaN


def masked_scores(query: Tensor, key: Tensor, visible: Tensor) -> Tensor:
    """Float32 scores for [batch, heads, length, head size]. `visible` is boolean and broadcasts to them.

    Spelled out because PyTorch's own attention, once traced, does its matmuls in float32.
    """
    scores = (query @ key.transpose(-1, -2)).float() * query.shape[-1] ** -0.5
    return torch.where(visible, scores, torch.full_like(scores, MASKED))


def visible_keys(present: Tensor) -> Tensor:
    """Turns [..., keys] of 1 (real) and 0 (padding) into a mask. A row of nothing but padding sees all of it.

    Neuron's compiler gives NaN for a softmax whose row is wholly masked.
    """
    return present == present.amax(-1, keepdim=True)


class Attention(nn.Module):
    """Masked multi-head attention. A back end may swap it for a faster one with the same result."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
        """From [batch, length, heads, head size] to [batch, length, heads * head size].

        `visible` is [batch, queries or 1, keys], and shows each query at least one key.
        """
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        return self.attend(query, key, value, visible[:, None]).transpose(1, 2).flatten(2)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
        """The attention itself, on [batch, heads, length, head size]."""
        return masked_scores(query, key, visible).softmax(-1).to(value.dtype) @ value
