"""Causal attention over a paged KV cache: a pool of blocks, of which each request has a table."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from qwen25_omni_neuron.layers.attention import masked_scores

BLOCK_ROWS = 128  # Trainium's memory and matmuls work on this many rows at once
SPARE = 0  # the block that takes padding's keys and values, and that pads a table


def blocks_for(rows: int) -> int:
    """How many blocks hold this many rows."""
    return -(-rows // BLOCK_ROWS)


@dataclass(frozen=True)
class CacheSize:
    """How much a KV cache holds in all, and of one request."""

    blocks: int  # numbered from 1, after the spare
    longest: int  # rows


@dataclass(frozen=True)
class CacheAccess:
    """Where the tokens of one call go, and what they see. All layers share it."""

    table: Tensor  # [batch, blocks]: each request's blocks, in order
    indexes: Tensor  # [batch, tokens], among the request's rows
    blocks: Tensor  # [batch, tokens]: the block that each token is written to,
    offsets: Tensor  # and its row there
    sees_cached: Tensor  # [batch, 1, cache length]: the rows before this call's first token
    sees_new: Tensor  # [batch, tokens, tokens]: every token sees at least itself
    cache_range: Tensor  # [cache length]
    # A call of several steps writes once, in its last. Until then each layer keeps its keys and values here.
    writes: bool = True
    unwritten: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)
    alone: "CacheAccess | None" = None  # this step by itself, for a form that writes at every step
    shared: dict[type, Any] = field(default_factory=dict)  # what a swapped form works out once for all layers

    @classmethod
    def causal(cls, table: Tensor, places: Tensor, cache_range: Tensor) -> "CacheAccess":
        """Lets each token see itself and its request's earlier tokens.

        `places` is [3, batch, tokens]: each token's index, block and offset.
        """
        indexes, blocks, offsets = places.unbind()
        return cls._of(table.long(), indexes, blocks.long(), offsets.long(), cache_range)

    def steps(self) -> list["CacheAccess"]:
        """The same access, a token at a time. Each step's places are those of all the tokens so far."""
        places, tokens = (self.indexes, self.blocks, self.offsets), self.indexes.shape[1]
        return [
            replace(
                self,
                indexes=self.indexes[:, :count],
                blocks=self.blocks[:, :count],
                offsets=self.offsets[:, :count],
                sees_new=self.sees_new[:, count - 1 : count, :count],
                writes=count == tokens,
                alone=self._of(
                    self.table, *(each[:, count - 1 : count] for each in places), self.cache_range
                ),
            )
            for count in range(1, tokens + 1)
        ]

    @classmethod
    def _of(cls, *tensors: Tensor) -> "CacheAccess":
        table, indexes, blocks, offsets, cache_range = tensors
        # By index and not by position: 3-D positions repeat and go backwards.
        sees_cached = cache_range[None, None, :] < indexes[:, :1, None]
        sees_new = indexes[:, None, :] <= indexes[:, :, None]
        return cls(table, indexes, blocks, offsets, sees_cached, sees_new, cache_range)


class CachedAttention(nn.Module):
    """Attention that keeps its keys and values. A back end may swap it for one with the same result."""

    keys: Tensor
    values: Tensor

    def __init__(self, kv_heads: int, head_dim: int, size: CacheSize) -> None:
        super().__init__()
        self.size = size
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1 + size.blocks, kv_heads, BLOCK_ROWS, head_dim))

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
        # A block's other rows are an earlier request's, and a weight of 0 would not stop a NaN in them.
        values = self._read(self.values, access)
        values = torch.where(access.sees_cached[..., None], values, torch.zeros_like(values))
        mixed = cached.to(value.dtype) @ values + new.to(value.dtype) @ value.transpose(1, 2)

        if access.writes:
            self._write(key, value, access)
        else:
            access.unwritten[self] = key, value
        return mixed.reshape(batch, heads, tokens, head_dim).transpose(1, 2).flatten(2)

    def _read(self, cache: Tensor, access: CacheAccess) -> Tensor:
        """Returns [batch, heads, cache length, head size]."""
        blocks = cache.index_select(0, access.table.flatten()).unflatten(0, access.table.shape)
        return blocks.transpose(1, 2).flatten(2, 3)

    def _write(self, key: Tensor, value: Tensor, access: CacheAccess) -> None:
        # Neuron's tracer recognises state as a buffer that is assigned anew, never written in place.
        places = self._places(access)
        self.keys, self.values = self.keys.index_put(places, key), self.values.index_put(places, value)

    def _places(self, access: CacheAccess) -> tuple[Tensor, ...]:
        """An index for every leading dimension, as in AWS's models, so that a head's row is one transfer."""
        heads = access.cache_range[: self.keys.shape[1]].long()
        return access.blocks[..., None], heads, access.offsets[..., None]


def _joint_softmax(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """One softmax over the last dimensions of both. Joining them would give a length that fits no tile."""
    highest = torch.maximum(first.amax(-1, keepdim=True), second.amax(-1, keepdim=True))
    first, second = (first - highest).exp(), (second - highest).exp()
    total = first.sum(-1, keepdim=True) + second.sum(-1, keepdim=True)
    return first / total, second / total
