"""Causal attention over a KV cache that has one slot for each running request."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qwen25_omni_neuron.layers.attention import attend


@dataclass(frozen=True)
class CacheSize:
    slots: int
    capacity: int  # tokens in a slot. Index `capacity` is the spare, where padding is written.


@dataclass(frozen=True)
class CacheAccess:
    """Where the tokens of one call go, and what they see. All layers share it."""

    slots: Tensor  # [batch]
    indexes: Tensor  # [batch, tokens], within the slot
    visible: Tensor  # [batch, tokens, cache length]

    @classmethod
    def causal(cls, slots: Tensor, indexes: Tensor, cache_range: Tensor) -> "CacheAccess":
        # By index and not by position: 3-D positions repeat and go backwards.
        return cls(slots.long(), indexes.long(), cache_range[None, None, :] <= indexes[:, :, None])


class CachedAttention(nn.Module):
    """A primitive: a back end may swap it for a faster one with the same result."""

    keys: Tensor
    values: Tensor

    def __init__(self, kv_heads: int, head_dim: int, size: CacheSize) -> None:
        super().__init__()
        self.size = size
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(kv_heads, size.slots * (size.capacity + 1), head_dim))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, access: CacheAccess) -> Tensor:
        """From [batch, tokens, heads, head size] to [batch, tokens, heads * head size]."""
        # Neuron's tracer recognises state as a buffer that is assigned anew, never written in place.
        self.keys = self._written(self.keys, key, access)
        self.values = self._written(self.values, value, access)

        batch, tokens, heads, head_dim = query.shape
        kv_heads = key.shape[2]
        # The queries of one KV head go as one long sequence, so that the cache is not repeated.
        grouped = query.transpose(1, 2).reshape(batch, kv_heads, -1, head_dim)
        visible = access.visible.repeat(1, heads // kv_heads, 1)[:, None]
        mixed = attend(grouped, self._read(self.keys, access), self._read(self.values, access), visible)
        return mixed.reshape(batch, heads, tokens, head_dim).transpose(1, 2).flatten(2)

    def _written(self, cache: Tensor, new: Tensor, access: CacheAccess) -> Tensor:
        rows = access.slots[:, None] * (self.size.capacity + 1) + access.indexes
        new = new.flatten(0, 1).transpose(0, 1)
        return torch.scatter(cache, 1, rows.reshape(1, -1, 1).expand_as(new), new)

    def _read(self, cache: Tensor, access: CacheAccess) -> Tensor:
        by_slot = cache.unflatten(1, (self.size.slots, -1))[:, :, : access.visible.shape[-1]]
        return by_slot.index_select(1, access.slots).transpose(0, 1)
