"""Runs a recording's pieces side by side on an event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from qwen25_omni_neuron.engine.outputs import Reply
from qwen25_omni_neuron.transcription.pieces import Piece

POLL_SECONDS = 0.05


async def run_in_lanes(
    pieces: Sequence[Piece],
    answer: Callable[[Piece], Awaitable[Reply]],
    lanes: int,
    has_room: Callable[[], bool] = lambda: True,
    more_to_come: Callable[[], bool] = lambda: False,
) -> dict[Piece, Reply]:
    """Answers up to `lanes` pieces at once. One lane always goes on, and the others only while `has_room`.

    `pieces` may grow for as long as `more_to_come`.
    """
    replies: dict[Piece, Reply] = {}
    taken = 0

    async def lane(always: bool) -> None:
        nonlocal taken
        while more_to_come() or taken < len(pieces):
            if taken < len(pieces) and (always or has_room()):
                piece, taken = pieces[taken], taken + 1
                replies[piece] = await answer(piece)
            else:
                await asyncio.sleep(POLL_SECONDS)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(lanes - 1):
                group.create_task(lane(always=False))
            await lane(always=True)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return replies
