"""Runs a recording's pieces side by side on an event loop."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable

from qwen25_omni_neuron.engine.outputs import Reply
from qwen25_omni_neuron.transcription.pieces import Piece

POLL_SECONDS = 0.05


async def run_in_lanes(
    pieces: Iterable[Piece],
    answer: Callable[[Piece], Awaitable[Reply]],
    lanes: int,
    has_room: Callable[[], bool] = lambda: True,
) -> dict[Piece, Reply]:
    """Answers up to `lanes` pieces at once. One lane always goes on, and the others only while `has_room`."""
    left = deque(pieces)
    replies: dict[Piece, Reply] = {}

    async def lane(always: bool) -> None:
        while left:
            if always or has_room():
                piece = left.popleft()
                replies[piece] = await answer(piece)
            else:
                await asyncio.sleep(POLL_SECONDS)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(lanes, len(left)) - 1):
                group.create_task(lane(always=False))
            await lane(always=True)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return replies
