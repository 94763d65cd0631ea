"""The DiT's compiled shapes, and which one serves a call."""

from collections.abc import Sequence
from dataclasses import dataclass

from qwen25_omni_neuron.components.buckets import Buckets

OVERHEAD_IN_BLOCKS = 2  # an evaluation reads all the weights, however small its tile
MAX_TILES = 4  # each place for a tile costs the look-back layers a block more, used or not


@dataclass(frozen=True, order=True)
class DitBucket:
    """The shape of one graph."""

    blocks: int
    evaluations: int = 1

    @property
    def name(self) -> str:
        """The graph's name."""
        return f"blocks_{self.blocks}" + f"_evaluations_{self.evaluations}" * (self.evaluations > 1)

    @property
    def tiles(self) -> int:
        """How many tiles a call can hold."""
        return max(1, min(MAX_TILES, self.blocks // 2))

    @property
    def cost(self) -> int:
        """A call's rough time, in evaluations of one block."""
        return self.evaluations * (self.blocks + OVERHEAD_IN_BLOCKS)


def dit_buckets(chosen: Buckets) -> list[DitBucket]:
    """A build's graphs: those of one evaluation, then those of a whole step."""
    return [*map(DitBucket, chosen.dit), *(DitBucket(*pair) for pair in chosen.dit_steps)]


def smallest(buckets: Sequence[DitBucket], blocks: Sequence[int], evaluations: int) -> DitBucket | None:
    """The smallest bucket that holds tiles of these lengths, if any does."""
    holding = (
        each
        for each in buckets
        if each.evaluations == evaluations and each.blocks >= sum(blocks) and each.tiles >= len(blocks)
    )
    return min(holding, default=None)
