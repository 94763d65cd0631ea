"""The queue of the events that a client is sent."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from qwen25_omni_neuron.progress import log
from qwen25_omni_neuron.serving.http.errors import describe
from qwen25_omni_neuron.serving.http.websockets import event_text


class OutputQueue:
    """A session's outgoing events. `add` never waits, so a change of state and its events are atomic."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[str] = asyncio.Queue()

    def add(self, kind: str, /, **fields: Any) -> None:
        """Queues an event of this type."""
        self._queue.put_nowait(event_text(kind, **fields))

    def add_error(self, error: Exception, event_id: str | None = None) -> None:
        """Queues an `error` event. `event_id` is that of the client's event at fault."""
        described = describe(error, fatal=False)[1]["error"]
        log.warning("An event was refused", extra={"fields": {"error": described["code"]}})
        self.add("error", error=described | {"event_id": event_id})

    async def sent(self) -> None:
        """Waits until every queued event is sent. Producers call this for backpressure."""
        await self._queue.join()

    async def messages(self) -> AsyncIterator[str]:
        """Yields each event's text, without end. It counts as sent once the next is asked for."""
        while True:
            yield await self._queue.get()
            self._queue.task_done()
