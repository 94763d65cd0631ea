"""The limits on how many requests may wait, and for how long."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from qwen25_omni_neuron.api.stream import AsyncStream
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.http.errors import HttpError


class Admission:
    """Counts the requests that need one of the engine's `slots`, and refuses those past a limit with 429."""

    def __init__(self, config: ServerConfig, slots: int) -> None:
        self.config, self._slots = config, slots
        self.num_preparing = 0
        self._streams: set[AsyncStream] = set()

    @property
    def demand(self) -> int:
        """How many requests hold a slot or will need one."""
        return self.num_preparing + sum(not stream.slot_freed for stream in self._streams)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Counts a request whose input is being read. Refuses it if the queue is full."""
        if self.demand >= self._slots + self.config.max_queue:
            raise HttpError(
                429, "queue_full", f"The queue of {self.config.max_queue} is full. Try again shortly."
            )
        self.num_preparing += 1
        try:
            yield
        finally:
            self.num_preparing -= 1

    @contextmanager
    def submitted(self, stream: AsyncStream) -> Iterator[None]:
        """Counts a request that the engine has taken. Leaving the block stops its work."""
        self._streams.add(stream)
        try:
            yield
        finally:
            stream.close()
            self._streams.remove(stream)

    @asynccontextmanager
    async def limited_wait(self, waited: float) -> AsyncIterator[None]:
        """Ends the block once its time and the seconds already `waited` add up to the limit."""
        limit = self.config.max_wait_seconds
        try:
            async with asyncio.timeout(limit - waited):
                yield
        except TimeoutError:
            raise HttpError(
                429, "queue_timeout", f"No turn came within {limit:g} s. Try again shortly."
            ) from None
