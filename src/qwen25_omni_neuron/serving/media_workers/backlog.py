"""Bounds the memory of prompts that wait for a slot. A photo's patches are many times its file's size."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

MAX_BYTES = 256 << 20


class Backlog:
    """Lets a prompt be built only while those that are built and waiting hold less than `MAX_BYTES`."""

    def __init__(self, workers: int, long_jobs: int) -> None:
        # A prompt's size is known only once it is built, so each of these may pass the limit by one prompt.
        self._building = {False: asyncio.Semaphore(workers), True: asyncio.Semaphore(long_jobs)}
        self._shrunk = asyncio.Event()
        self._bytes = 0

    @asynccontextmanager
    async def turn(self, long: bool) -> AsyncIterator[None]:
        """Waits, in order of arrival, for the right to build one prompt. Long jobs queue apart."""
        async with self._building[long]:
            while self._bytes >= MAX_BYTES:
                self._shrunk.clear()
                await self._shrunk.wait()
            yield

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Counts a waiting prompt of `size` bytes. Enter this before leaving `turn`."""
        self._bytes += size
        try:
            yield
        finally:
            self._bytes -= size
            self._shrunk.set()
