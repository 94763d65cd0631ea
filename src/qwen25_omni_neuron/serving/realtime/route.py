"""The WebSocket route: admits sessions, and carries their events in both directions."""

import asyncio
import math
import time
from contextlib import suppress

from starlette.websockets import WebSocket

from qwen25_omni_neuron.errors import OmniError
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.http.websockets import CLOSED, accept, close_with_error
from qwen25_omni_neuron.serving.realtime.lifetime import Lifetime
from qwen25_omni_neuron.serving.realtime.output_queue import OutputQueue
from qwen25_omni_neuron.serving.realtime.session import Session
from qwen25_omni_neuron.serving.service import Service


class RealtimeRoute:
    """Admits sessions up to the server's limit, and runs each until it ends."""

    def __init__(self, service: Service) -> None:
        self._service, self._open = service, 0
        service.metrics.sessions.set_function(lambda: self._open)

    async def serve(self, websocket: WebSocket) -> None:
        """Runs one connection. If the server ends it, the reason is sent as a last `error` event."""
        try:
            await self._admit_and_run(websocket)
        except Exception as error:
            with suppress(TimeoutError):
                await asyncio.wait_for(close_with_error(websocket, error), self._service.config.stall_seconds)

    async def _admit_and_run(self, websocket: WebSocket) -> None:
        service = self._service
        service.lifecycle.check_ready()
        service.check_model(websocket.query_params.get("model") or None)
        if self._open >= (limit := service.config.max_sessions):
            message = f"This server has its limit of {limit} session(s) open. Try again shortly."
            raise HttpError(429, "too_many_sessions", message)
        self._open += 1
        try:
            try:
                await accept(websocket)
            except CLOSED:
                return
            await _Connection(service, websocket).run()
        finally:
            self._open -= 1


class _Connection:
    def __init__(self, service: Service, websocket: WebSocket) -> None:
        self._service, self._websocket, self._output_queue = service, websocket, OutputQueue()
        self._session = Session(
            service, self._output_queue, websocket.query_params.get("intent") == "transcription"
        )
        self._lifetime = Lifetime(service, self._session)

    async def run(self) -> None:
        """Runs and then closes the session. Returns if the client left, and raises for other endings."""
        watching = self._service.lifecycle.unless_aborted(self._lifetime.watch())
        writing, *others = map(asyncio.ensure_future, (self._write(), self._read(), watching))
        error = None
        try:
            done, _ = await asyncio.wait([writing, *others], return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except OmniError as ending:
            error = ending
            raise
        finally:
            await asyncio.shield(self._close(writing, others, error))

    async def _close(
        self, writing: asyncio.Task[None], others: list[asyncio.Task[None]], error: OmniError | None
    ) -> None:
        """Closes the session. If the server ended it, the queued events are sent first."""
        await _cancel(others)
        await self._session.close(error)
        tasks = [writing, asyncio.ensure_future(self._output_queue.sent())]
        if error:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await _cancel(tasks)

    async def _read(self) -> None:
        while (message := await self._websocket.receive())["type"] != "websocket.disconnect":
            self._lifetime.heard_at = math.inf  # the client is not away while its event is handled
            await self._handle(message.get("text"))
            await self._output_queue.sent()  # so a client that does not read cannot pile up answers
            await self._session.transcriber.until_room()
            self._lifetime.heard_at = time.monotonic()

    async def _handle(self, text: str | None) -> None:
        limit = self._service.config.max_body_mib
        if text is None:
            self._output_queue.add_error(
                HttpError(400, "invalid_event", "Send each event as JSON in a text message.")
            )
        elif len(text) > limit << 20:
            message = f"The event is over this server's {limit} MiB. Send smaller media."
            self._output_queue.add_error(HttpError(413, "event_too_large", message))
        else:
            await self._session.handle(text)

    async def _write(self) -> None:
        """Sends queued events until the client leaves or stops reading."""
        with suppress(TimeoutError, *CLOSED):
            async for message in self._output_queue.messages():
                async with asyncio.timeout(self._service.config.stall_seconds):
                    await self._websocket.send_text(message)


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
