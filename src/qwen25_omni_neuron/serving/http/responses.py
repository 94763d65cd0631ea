"""Responses in JSON and in server-sent events, and the work behind them stopped when the client goes."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Mapping
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from fastapi.responses import Response
from sse_starlette.sse import EventSourceResponse, SendTimeoutError
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from qwen25_omni_neuron.serving.http.errors import describe

RETRY_SECONDS = 2
Result = TypeVar("Result")


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Sends JSON escaped to ASCII, since an error may quote text that is not valid Unicode."""
    return Response(json.dumps(body), status, headers, "application/json")


def error_response(error: Exception) -> Response:
    """Sends an error in OpenAI's shape, with the headers that its status calls for."""
    status, body = describe(error)
    headers = {"Retry-After": str(RETRY_SECONDS)} if status in (429, 503) else {}
    return json_response(body, status, {"WWW-Authenticate": "Bearer"} if status == 401 else headers)


async def cancel_on_disconnect(receive: Receive, work: Awaitable[Result]) -> Result:
    """Awaits `work`. If the client leaves first, cancels it and raises `ClientDisconnect`."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        working.cancel()

    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(watch())
    try:
        return await working
    except asyncio.CancelledError:
        if watching.done():
            raise ClientDisconnect from None
        raise
    finally:
        watching.cancel()


class EventStream(EventSourceResponse):
    """Streams `first`, then `rest`, then `[DONE]`. An error is sent as the last event instead."""

    def __init__(self, first: Any, rest: AsyncGenerator[Any], stall_seconds: float) -> None:
        self._first, self._rest = first, rest
        headers = {"Cache-Control": "no-cache"}
        super().__init__(self._data(), headers=headers, ping=0, sep="\n", send_timeout=stall_seconds)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._rest):
            with suppress(SendTimeoutError):  # a client that stops reading is dropped
                await super().__call__(scope, receive, send)

    async def _data(self) -> AsyncIterator[Any]:
        yield json.dumps(self._first)
        try:
            async for event in self._rest:
                yield json.dumps(event)
            yield "[DONE]"
        except Exception as error:
            yield json.dumps(describe(error)[1])


class NamedEventStream(EventStream):
    """Streams events under the names of their types. They report their own ending, and their own errors."""

    async def _data(self) -> AsyncIterator[Any]:
        yield {"event": self._first["type"], "data": json.dumps(self._first)}
        async for event in self._rest:
            yield {"event": event["type"], "data": json.dumps(event)}
