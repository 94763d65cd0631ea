"""Causal attention over a KV cache that has one slot for each running request."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from qwen25_omni_neuron.layers.attention import masked_scores

TILE_ROWS = 128  # Trainium's memory and matmuls work on this many rows at once


def whole_tiles(rows: int) -> int:
    """`rows`, rounded up to a multiple of the tile."""
    return -(-rows // TILE_ROWS) * TILE_ROWS


@dataclass(frozen=True)
class CacheSize:
    """How many requests a KV cache holds, and how many tokens of each."""

    slots: int
    capacity: int  # tokens in a slot. Index `capacity` is the spare, where padding is written.

    @property
    def stride(self) -> int:
        """Rows from the start of one slot to the start of the next."""
        return whole_tiles(self.capacity + 1)


@dataclass(frozen=True)
class CacheAccess:
    """Where the tokens of one call go, and what they see. All layers share it."""

    slots: Tensor  # [batch]
    indexes: Tensor  # [batch, tokens], within the slot
    sees_cached: Tensor  # [batch, 1, cache length]: the rows before this call's first token
    sees_new: Tensor  # [batch, tokens, tokens]: every token sees at least itself
    cache_range: Tensor  # [cache length]
    # A call of several steps writes once, in its last. Until then each layer keeps its keys and values here.
    writes: bool = True
    unwritten: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)
    alone: "CacheAccess | None" = None  # one such step, if those before it were in the cache already
    shared: dict[type, Any] = field(default_factory=dict)  # what a swapped form works out once for all layers

    @classmethod
    def causal(cls, slots: Tensor, indexes: Tensor, cache_range: Tensor) -> "CacheAccess":
        """Lets each token see itself and the earlier tokens of its slot."""
        # By index and not by position: 3-D positions repeat and go backwards.
        sees_cached = cache_range[None, None, :] < indexes[:, :1, None]
        sees_new = indexes[:, None, :] <= indexes[:, :, None]
        return cls(slots.long(), indexes.long(), sees_cached, sees_new, cache_range)

    def steps(self) -> list["CacheAccess"]:
        """The same access, a token at a time. Each step's `indexes` are those of all the tokens so far."""
        tokens = self.indexes.shape[1]
        return [
            replace(
                self,
                indexes=self.indexes[:, :count],
                sees_new=self.sees_new[:, count - 1 : count, :count],
                writes=count == tokens,
                alone=self.causal(self.slots, self.indexes[:, count - 1 : count], self.cache_range),
            )
            for count in range(1, tokens + 1)
        ]


class CachedAttention(nn.Module):
    """Attention that keeps its keys and values. A back end may swap it for one with the same result."""

    keys: Tensor
    values: Tensor

    def __init__(self, kv_heads: int, head_dim: int, size: CacheSize) -> None:
        super().__init__()
        self.size = size
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(kv_heads, size.slots * size.stride, head_dim))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, access: CacheAccess) -> Tensor:
        """From [batch, tokens, heads, head size] to [batch, tokens, heads * head size].

        It attends over the cache as it was and over the new keys, and writes last, as NxDI does. Neuron's
        compiler can return outdated values from a cache that a graph writes and then reads.
        """
        batch, tokens, heads, head_dim = query.shape
        kv_heads = key.shape[2]
        if earlier := access.unwritten.pop(self, None):
            key, value = torch.cat([earlier[0], key], 1), torch.cat([earlier[1], value], 1)
        # The queries of one KV head go as one long sequence, so that the cache is not repeated.
        grouped = query.transpose(1, 2).reshape(batch, kv_heads, -1, head_dim)
        sees_new = access.sees_new.repeat(1, heads // kv_heads, 1)
        cached, new = _joint_softmax(
            masked_scores(grouped, self._read(self.keys, access), access.sees_cached[:, None]),
            masked_scores(grouped, key.transpose(1, 2), sees_new[:, None]),
        )
        mixed = cached.to(value.dtype) @ self._read(self.values, access)
        mixed = mixed + new.to(value.dtype) @ value.transpose(1, 2)

        if access.writes:
            self._write(key, value, access)
        else:
            access.unwritten[self] = key, value
        return mixed.reshape(batch, heads, tokens, head_dim).transpose(1, 2).flatten(2)

    def _read(self, cache: Tensor, access: CacheAccess) -> Tensor:
        by_slot = cache.unflatten(1, (self.size.slots, -1))[:, :, : access.sees_cached.shape[-1]]
        return by_slot.index_select(1, access.slots).transpose(0, 1)

    def _write(self, key: Tensor, value: Tensor, access: CacheAccess) -> None:
        # Neuron's tracer recognises state as a buffer that is assigned anew, never written in place.
        self.keys = self._written(self.keys, key, access)
        self.values = self._written(self.values, value, access)

    def _written(self, cache: Tensor, new: Tensor, access: CacheAccess) -> Tensor:
        rows = access.slots[:, None] * self.size.stride + access.indexes
        new = new.flatten(0, 1).transpose(0, 1)
        return torch.scatter(cache, 1, rows.reshape(1, -1, 1).expand_as(new), new)


def _joint_softmax(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """One softmax over the last dimensions of both. Joining them would give a length that fits no tile."""
    highest = torch.maximum(first.amax(-1, keepdim=True), second.amax(-1, keepdim=True))
    first, second = (first - highest).exp(), (second - highest).exp()
    total = first.sum(-1, keepdim=True) + second.sum(-1, keepdim=True)
    return first / total, second / total
