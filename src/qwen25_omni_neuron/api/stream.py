"""`Stream` and `AsyncStream`: the iterators over a request's events."""

import asyncio
import queue
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self

from qwen25_omni_neuron.api.client import Client
from qwen25_omni_neuron.engine.outputs import AudioChunk, Event, PromptLogprobs, TextDelta, ToolCallDelta
from qwen25_omni_neuron.engine.request import ADMITTED, Request
from qwen25_omni_neuron.errors import OmniError


class _Reader:
    def __init__(self, client: Client, request: Request) -> None:
        self._client, self._request = client, request  # an open stream keeps its model loaded

    def _accept(self, event: Any) -> Any:
        """Raises an error, closes after the last event, and tells the engine what has been read."""
        if isinstance(event, AudioChunk):
            self._request.samples_read += len(event.audio)
            self._client.engine.wake()
        elif not isinstance(event, TextDelta | ToolCallDelta | PromptLogprobs):
            self.close()
        if isinstance(event, OmniError):
            raise event
        return event

    def close(self) -> None:
        """Stops the work and frees the slot. Dropping the stream does the same."""
        if not self._request.aborted:
            self._client.engine.abort(self._request)
            self._request.sink(None)  # ends a read that is waiting

    def __del__(self) -> None:
        self.close()


class Stream(_Reader):
    """Yields `TextDelta`, `ToolCallDelta` and `AudioChunk`, and last the `Reply`. Any thread may close it."""

    def __init__(self, client: Client, request: Request, events: "queue.SimpleQueue[Any]") -> None:
        super().__init__(client, request)
        self._events = events

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        self._client.engine.check_process()
        event = ADMITTED
        try:
            while event is ADMITTED:
                event = None if self._request.aborted else self._events.get()
        except BaseException:  # Ctrl-C
            self.close()
            raise
        if event is None:
            raise StopIteration
        return self._accept(event)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncQueue:
    """Carries events from the engine's thread to the event loop that reads them."""

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None  # set once the stream starts
        self.items: asyncio.Queue[Any] = asyncio.Queue()

    def put(self, event: Any) -> None:
        """Queues an event for the loop. Any thread may call this."""
        with suppress(RuntimeError):  # the loop has closed, so nobody reads
            if self.loop:
                self.loop.call_soon_threadsafe(self.items.put_nowait, event)


class AsyncStream(_Reader):
    """Yields `Stream`'s events to `async for`. The first read, or `async with`, starts the request."""

    def __init__(
        self, client: Client, request: Request, events: AsyncQueue, prepare: Callable[[], Awaitable[None]]
    ) -> None:
        super().__init__(client, request)
        self._events = events
        self._prepare: Callable[[], Awaitable[None]] | None = prepare
        self._task: asyncio.Task[Any] | None = None
        self._read_cancelled = False
        self._on_task_done = partial(_abort_if_cancelled, client, request)

    @property
    def slot_freed(self) -> bool:
        """Whether the request neither holds a KV slot nor waits for one, though its speech may go on."""
        return self._request.slot_freed

    @property
    def speed(self) -> float:
        """The playback speed, from which the engine sizes the audio buffer. Set it before `submit`."""
        return self._request.speed

    @speed.setter
    def speed(self, speed: float) -> None:
        self._request.speed = speed

    async def submit(self) -> None:
        """Reads the input, waits for the components that it needs, and queues the request."""
        prepare, self._prepare = self._prepare, None
        if prepare and not self._request.aborted:
            self._events.loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
            if self._task:  # it may be cancelled between two reads
                self._task.add_done_callback(self._on_task_done)
            await self._or_close(prepare())
            self._client.engine.submit(self._request)

    async def admitted(self) -> None:
        """Returns once the request has stopped waiting for a slot. Call it before the first read."""
        if (event := await self._get()) is not ADMITTED:
            self._accept(event)

    def close(self) -> None:
        """Stops the work and frees the slot. Dropping the stream or cancelling its task does the same."""
        super().close()
        if self._task:
            self._task.remove_done_callback(self._on_task_done)

    async def aclose(self) -> None:
        """The same as `close`, for `contextlib.aclosing`."""
        self.close()

    async def _get(self) -> Any:
        if self._read_cancelled:  # a plain end would make a cut reply look finished
            raise RuntimeError(
                "An earlier read of this stream was cancelled or timed out, which stopped its request. "
                "To wait for a time and then go on, give the read's task to asyncio.wait."
            )
        await self.submit()
        return None if self._request.aborted else await self._or_close(self._events.items.get())

    async def _or_close(self, work: Awaitable[Any]) -> Any:
        try:
            return await work
        except BaseException as error:
            self._read_cancelled = isinstance(error, asyncio.CancelledError)
            self.close()
            raise

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while (event := await self._get()) is ADMITTED:
            pass
        if event is None:
            raise StopAsyncIteration
        return self._accept(event)

    async def __aenter__(self) -> Self:
        await self.submit()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


def _abort_if_cancelled(client: Client, request: Request, task: asyncio.Task[Any]) -> None:
    if task.cancelled():
        client.engine.abort(request)
