"""The WebSocket around a session: who gets one, how its events travel, and when it ends."""

import asyncio
import math
import time
from contextlib import suppress

from starlette.websockets import WebSocket

from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.http.records import current
from qwen25_omni_neuron.serving.http.websockets import CLOSED, accept, close_with_error
from qwen25_omni_neuron.serving.realtime.events import Outbox
from qwen25_omni_neuron.serving.realtime.session import Session
from qwen25_omni_neuron.serving.service import Service

TICK_SECONDS = 0.2


class RealtimeRoute:
    """Admits sessions up to the server's limit, and runs each until it ends."""

    def __init__(self, service: Service) -> None:
        self._service, self._open = service, 0
        service.metrics.sessions.set_function(lambda: self._open)

    async def serve(self, websocket: WebSocket) -> None:
        """Runs one connection. Whatever ends it, but the client, is sent as a last `error` event."""
        try:
            await self._admit_and_run(websocket)
        except Exception as error:
            with suppress(TimeoutError):
                await asyncio.wait_for(close_with_error(websocket, error), self._service.config.stall_seconds)

    async def _admit_and_run(self, websocket: WebSocket) -> None:
        service = self._service
        service.check_ready()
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
        self._service, self._websocket, self._outbox = service, websocket, Outbox()
        self._session = Session(service, self._outbox)
        self._last_event = time.monotonic()

    async def run(self) -> None:
        """Returns when the client has gone, and raises any other ending. The session is closed first."""
        watching = self._service.unless_aborted(self._watch())
        tasks = [asyncio.ensure_future(work) for work in (self._read(), self._write(), watching)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            await asyncio.shield(self._close(tasks))

    async def _close(self, tasks: list[asyncio.Task[None]]) -> None:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._session.close()

    async def _read(self) -> None:
        while (message := await self._websocket.receive())["type"] != "websocket.disconnect":
            self._last_event = math.inf  # it is not idle while this one is handled
            await self._handle(message.get("text"))
            await self._outbox.sent()  # so a client that does not read cannot pile up answers
            self._last_event = time.monotonic()

    async def _handle(self, text: str | None) -> None:
        limit = self._service.config.max_body_mib
        if text is None:
            self._outbox.add_error(
                HttpError(400, "invalid_event", "Send each event as JSON in a text message.")
            )
        elif len(text) > limit << 20:
            message = f"The event is over this server's {limit} MiB. Send smaller media."
            self._outbox.add_error(HttpError(413, "event_too_large", message))
        else:
            await self._session.handle(text)

    async def _write(self) -> None:
        """Returns if the client has gone, or has stopped reading."""
        with suppress(TimeoutError, *CLOSED):
            async for message in self._outbox.messages():
                async with asyncio.timeout(self._service.config.stall_seconds):
                    await self._websocket.send_text(message)

    async def _watch(self) -> None:
        """Ends a session that is idle for too long, or at all once the server is stopping."""
        last_busy = time.monotonic()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if self._session.is_busy:
                last_busy = time.monotonic()
                continue
            await self._outbox.sent()  # the end of its last reply
            if self._service.state == "stopping" and (record := current.get()):
                record.fail(101, "server_stopping")  # it loses nothing, so it must raise no alert
            self._service.check_ready()
            limit = self._service.config.idle_seconds
            if time.monotonic() - max(last_busy, self._last_event) > limit:
                raise HttpError(408, "session_idle", f"Nothing has happened for {limit:g} s. Connect again.")
