"""Responses that do their work while they watch the client, and stop it when the client goes."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any

from fastapi.responses import Response
from starlette.types import Message, Receive, Scope, Send

from qwen25_omni_neuron.serving.http.errors import describe, error_response
from qwen25_omni_neuron.serving.http.wire import server_event


class Watched(Response):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.ensure_future(self.respond(scope, receive, send))
        watch = asyncio.ensure_future(_until_gone(receive))
        try:
            await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
        finally:
            watch.cancel()
            work.cancel()
            with suppress(asyncio.CancelledError, ConnectionError):
                await work

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError


class Later(Watched):
    def __init__(self, make: Callable[[], Awaitable[Response]]) -> None:
        super().__init__()
        self._make = make

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._make()
        except Exception as error:
            response = error_response(error)
        await response(scope, receive, send)


class EventStream(Watched):
    """An error before the first event gets its own status. A later one is the stream's last event."""

    def __init__(self, events: AsyncGenerator[Any], stall_seconds: float) -> None:
        super().__init__()
        self._events, self._stall_seconds = events, stall_seconds

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            try:
                # Python 3.11's `wait_for` can swallow the cancellation that a leaving client causes.
                async with asyncio.timeout(self._stall_seconds):
                    await send(message)
            except TimeoutError:
                raise ConnectionAbortedError("the client has stopped reading") from None

        async with aclosing(self._events) as events:
            try:
                event = await anext(events)
            except Exception as error:
                await error_response(error)(scope, receive, send)
                return
            headers = [
                (b"content-type", b"text/event-stream"),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),
            ]
            await send_in_time({"type": "http.response.start", "status": 200, "headers": headers})
            while event is not None:
                await send_in_time(
                    {"type": "http.response.body", "body": server_event(event), "more_body": True}
                )
                try:
                    event = await anext(events, None)
                except Exception as error:
                    await send_in_time(
                        {"type": "http.response.body", "body": server_event(describe(error)[1])}
                    )
                    return
        await send_in_time({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
