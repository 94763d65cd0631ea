"""How a speech is cut into tiles of the compiled sizes. All counts are in blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

from qwen25_omni_neuron.components.dit.buckets import DitBucket


@dataclass(frozen=True)
class Tile:
    """Consecutive blocks that go through the DiT together."""

    start: int
    size: int
    finished: int  # the rest is look-ahead, which the next tile does again


def whole_tiles(blocks: int, sizes: Sequence[int], look_ahead: int, start: int = 0) -> list[Tile]:
    """The cheapest tiles that cover `blocks` from `start` on. Only the last may be short of its bucket."""

    def finished(size: int, left: int) -> int:
        return left if size >= left else size - look_ahead

    cheapest = [(0, 0)]  # for each count of blocks left: the cost, and the size to begin with
    for left in range(1, blocks + 1):
        costs = ((DitBucket(size).cost + cheapest[left - finished(size, left)][0], size) for size in sizes)
        cheapest.append(min(costs))

    tiles = []
    while blocks:
        size = cheapest[blocks][1]
        tiles.append(Tile(start, min(size, blocks), finished(size, blocks)))
        start, blocks = start + tiles[-1].finished, blocks - tiles[-1].finished
    return tiles
