"""How a speech is cut into tiles of the compiled sizes. All counts are in blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

CALL_COST_IN_BLOCKS = 2  # a call reads all the weights, however small its tile


@dataclass(frozen=True)
class Tile:
    """Consecutive blocks that go through the DiT in one call."""

    start: int
    size: int  # its bucket
    finished: int  # the rest is look-ahead, which the next tile does again, or padding


def whole_tiles(blocks: int, sizes: Sequence[int], look_ahead: int, start: int = 0) -> list[Tile]:
    """The cheapest tiles that cover `blocks` from `start` on."""

    def finished(size: int, left: int) -> int:
        return left if size >= left else size - look_ahead

    cheapest = [(0, 0)]  # for each count of blocks left: the cost, and the size to begin with
    for left in range(1, blocks + 1):
        costs = (
            (size + CALL_COST_IN_BLOCKS + cheapest[left - finished(size, left)][0], size) for size in sizes
        )
        cheapest.append(min(costs))

    tiles = []
    while blocks:
        size = cheapest[blocks][1]
        tiles.append(Tile(start, size, finished(size, blocks)))
        start, blocks = start + tiles[-1].finished, blocks - tiles[-1].finished
    return tiles


def stream_tile(start: int, sizes: Sequence[int], look_ahead: int) -> Tile:
    """A stream's next tile. Tiles start small and roughly double, so playback starts early.

    None adds more speech than has gone before, so each can be made while the earlier speech plays.
    """
    size = max((size for size in sizes if size - look_ahead <= start), default=min(sizes))
    return Tile(start, size, size - look_ahead)
