"""Which rows of a DiT call one rank computes, and where each row's neighbours are. All of it is traced.

A row is one block in one guidance half: first every block guided, then every block unguided. A strand is
one tile's rows in one half. Each strand has a left context, the block before it, and those follow the rows.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from qwen25_omni_neuron.layers.attention import visible_keys
from qwen25_omni_neuron.layers.collectives import Collectives


@dataclass(frozen=True)
class Reach:
    """What a rank's rows see in one kind of layer."""

    sources: Tensor  # the rows and left contexts whose keys are needed
    own: slice  # where the rank's rows are among the sources
    neighbours: Tensor  # for each of its rows, the sources that it attends to
    cos: Tensor
    sin: Tensor
    visible: Tensor


class Rows:
    """One rank's share of the rows, which is a consecutive run of them."""

    def __init__(
        self, rank: Tensor, tile: Tensor, cos: Tensor, sin: Tensor, present: Tensor, collectives: Collectives
    ) -> None:
        """`tile` numbers each block's tile. The tables have a row for each block, then one for each tile."""
        self._tables, self._collectives, self._device = (cos, sin, present), collectives, tile.device
        blocks, self._tiles = len(tile), len(present) - len(tile)
        self._total, self._count = 2 * blocks, -(-2 * blocks // collectives.size)
        # The rows form a ring, so that each has two neighbours, and a rank with none left repeats some.
        # Not a remainder: the device may divide integers through a float32 reciprocal.
        length = collectives.size * self._count + 2
        ring = self._range(self._total).repeat(length // self._total + 2)[self._total - 1 :][:length]
        self._around = ring.index_select(0, rank.int() * self._count + self._range(self._count + 2))
        self._strands = torch.cat([tile, tile + self._tiles]).index_select(0, self._around)
        of_blocks, of_contexts = self._range(blocks), self._range(self._tiles) + blocks
        self._table_rows = torch.cat([of_blocks, of_blocks, of_contexts, of_contexts])

    def own(self, all_rows: Tensor) -> Tensor:
        """Picks this rank's rows."""
        return all_rows.index_select(0, self._around[1:-1])

    def gathered(self, own: Tensor) -> Tensor:
        """Joins every rank's rows."""
        by_rank = self._collectives.all_gather(own).unflatten(-1, (self._collectives.size, -1))
        return by_rank.permute(2, 0, 1, 3).flatten(0, 1)[: self._total]

    def reach(self, behind: int, ahead: int) -> Reach:
        """What the rows see in a layer that attends to `behind` blocks before and `ahead` after (0 or 1)."""
        sources = self._around[1 - behind : self._count + 1 + ahead]
        own, strand = self._range(self._count) + behind, self._strands[1:-1]
        neighbours, exists = [own], [torch.ones_like(own)] * (behind + 1)
        if behind:
            neighbours.insert(0, torch.where(strand == self._strands[:-2], own - 1, len(sources) + strand))
            sources = torch.cat([sources, self._range(2 * self._tiles) + self._total])
        if ahead:
            # A tile's last block gets itself again, masked: a mask would not stop another request's NaN.
            exists.append((strand == self._strands[2:]).int())
            neighbours.append(own + exists[-1])
        table_rows, seen = self._table_rows.index_select(0, sources), torch.stack(neighbours, 1).flatten()
        cos, sin, present = (table.index_select(0, table_rows) for table in self._tables)
        present = present.index_select(0, seen) * torch.stack(exists, 1).view(-1, 1)
        visible = visible_keys(present.view(self._count, 1, -1))
        own_rows = slice(behind, behind + self._count)
        return Reach(sources, own_rows, seen, cos[:, :, None], sin[:, :, None], visible)

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self._device)
