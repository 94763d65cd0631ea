"""Divides heads, MLP widths and vocabularies among the ranks.

A `Split` lists which units of a dimension a rank owns. Where the units do not divide, the rank is
padded with units of zeros, which add nothing to any sum.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

PADDING = -1


@dataclass(frozen=True)
class Split:
    """One rank's part of a dimension, in units such as heads."""

    total: int  # units in the whole dimension
    units: tuple[int, ...]  # this rank's, or PADDING
    unit_size: int = 1

    @property
    def whole_width(self) -> int:
        """The length of the dimension in the checkpoint."""
        return self.total * self.unit_size

    @property
    def width(self) -> int:
        """The length of the dimension on this rank, padding included."""
        return len(self.units) * self.unit_size

    def take(self, whole: Tensor, dim: int = 0) -> Tensor:
        """This rank's part of `whole`. It is a view where the units are one unpadded run."""
        first, count = self.units[0], len(self.units)
        if first != PADDING and self.units == tuple(range(first, first + count)):
            return whole.narrow(dim, first * self.unit_size, self.width)
        source = whole.unflatten(dim, (self.total, self.unit_size)).movedim(dim, 0)
        part = source.new_zeros((count, *source.shape[1:]))
        if not whole.is_meta:
            units = torch.tensor(self.units)
            part[units != PADDING] = source[units[units != PADDING]]
        return part.movedim(0, dim).flatten(dim, dim + 1)


@dataclass(frozen=True)
class Shard:
    """One rank's place among `size` tensor-parallel ranks."""

    rank: int = 0
    size: int = 1

    def split(self, total: int, unit_size: int = 1) -> Split:
        """This rank's part of `total` units. Ranks get equal runs, and the last ones are padded."""
        return Split(total, _run(total, self.rank, self.size), unit_size)

    def split_heads(self, heads: int, kv_heads: int, head_dim: int) -> tuple[Split, Split]:
        """The query and KV heads of this rank. A query head stays with its KV head.

        With fewer KV heads than ranks, each is copied to as many ranks as there is room for, and
        its queries are divided among the copies.
        """
        group = heads // kv_heads
        copies = max(1, self.size // kv_heads)
        kv = _run(kv_heads, self.rank // copies, -(-self.size // copies))
        members = _run(group, self.rank % copies, copies)
        queries = tuple(
            PADDING if PADDING in (head, member) else head * group + member
            for head in kv
            for member in members
        )
        return Split(heads, queries, head_dim), Split(kv_heads, kv, head_dim)


def _run(total: int, part: int, parts: int) -> tuple[int, ...]:
    count = -(-total // parts)
    return tuple(unit if unit < total else PADDING for unit in range(part * count, (part + 1) * count))
