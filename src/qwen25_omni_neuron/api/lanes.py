"""Runs the parts of one job, such as a recording's pieces, side by side on an event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

POLL_SECONDS = 0.05
Part = TypeVar("Part")
Result = TypeVar("Result")


async def run_in_lanes(
    parts: Sequence[Part],
    answer: Callable[[Part], Awaitable[Result]],
    lanes: int,
    has_room: Callable[[], bool] = lambda: True,
    more_to_come: Callable[[], bool] = lambda: False,
) -> dict[Part, Result]:
    """Runs up to `lanes` parts concurrently. One lane always runs, and the others only while `has_room()`.

    The caller may append to `parts` for as long as `more_to_come()` is true.
    """
    results: dict[Part, Result] = {}
    taken = 0

    async def lane(always: bool) -> None:
        nonlocal taken
        while more_to_come() or taken < len(parts):
            if taken < len(parts) and (always or has_room()):
                part, taken = parts[taken], taken + 1
                results[part] = await answer(part)
            else:
                await asyncio.sleep(POLL_SECONDS)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(lanes - 1):
                group.create_task(lane(always=False))
            await lane(always=True)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return results
