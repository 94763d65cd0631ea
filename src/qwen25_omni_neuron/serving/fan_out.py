"""Runs the parts of one request side by side, in the slots that other requests leave free."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from qwen25_omni_neuron.api.lanes import POLL_SECONDS, Part, Result, run_in_lanes
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.service import Service


async def fan_out(
    service: Service,
    parts: Sequence[Part],
    attempt: Callable[[Part, Callable[[], None]], Awaitable[Result]],
    more_to_come: Callable[[], bool] = lambda: False,
    *,
    waits: bool = False,
) -> dict[Part, Result]:
    """Runs the parts concurrently, and returns each one's result.

    A 429 is raised only until the first part is admitted, and never with `waits`. Otherwise it is retried.

    `attempt` is given a part, and a function to call once the engine has admitted it.
    """
    slots = service.info.slots

    def admitted() -> None:
        nonlocal waits
        waits = True  # a full queue must not waste the work done so far

    async def answer(part: Part) -> Result:
        while True:
            try:
                return await attempt(part, admitted)
            except HttpError as error:
                if error.status != 429 or not waits:
                    raise
            await asyncio.sleep(POLL_SECONDS)

    return await run_in_lanes(parts, answer, slots, lambda: service.admission.demand < slots, more_to_come)
