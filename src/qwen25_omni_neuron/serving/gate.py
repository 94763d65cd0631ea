"""Who runs now, who waits, and who is told to come back."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.http.errors import HttpError


class Gate:
    def __init__(self, slots: int, config: ServerConfig) -> None:
        self.slots = slots
        self.inside = 0  # waiting, being decoded or running
        self.running = 0
        self._config = config
        self._slots = asyncio.Semaphore(slots)
        self._voices = asyncio.Semaphore(config.max_voices or slots)

    @contextmanager
    def entered(self) -> Iterator[None]:
        if self.inside >= self.slots + self._config.max_queue:
            raise HttpError(
                429, "queue_full", f"The queue of {self._config.max_queue} is full. Try again shortly."
            )
        self.inside += 1
        try:
            yield
        finally:
            self.inside -= 1

    @asynccontextmanager
    async def turn(self, speaks: bool) -> AsyncIterator[None]:
        limit = self._config.max_wait_seconds
        async with AsyncExitStack() as held:
            try:
                async with asyncio.timeout(limit):
                    if speaks:  # first, so that waiting for a voice holds no slot
                        await held.enter_async_context(self._voices)
                    await held.enter_async_context(self._slots)
            except TimeoutError:
                raise HttpError(
                    429, "queue_timeout", f"No turn came within {limit:g} s. Try again shortly."
                ) from None
            self.running += 1
            try:
                yield
            finally:
                self.running -= 1
