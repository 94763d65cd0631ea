"""JSON, byte-stream and server-sent-event responses. A client's disconnect cancels the work behind them."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Mapping
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from fastapi.responses import Response, StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from qwen25_omni_neuron.serving.http.errors import describe

RETRY_SECONDS = 2
_UNBUFFERED = {"Cache-Control": "no-cache", "Connection": "keep-alive", "X-Accel-Buffering": "no"}
Result = TypeVar("Result")


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Sends JSON escaped to ASCII, since an error may quote text that is not valid Unicode."""
    return Response(json.dumps(body), status, headers, "application/json")


async def long_json_response(body: Any) -> Response:
    """Sends large JSON, encoded in pieces on a thread. `json.dumps` would hold the GIL throughout."""
    text = await asyncio.to_thread(lambda: "".join(json.JSONEncoder().iterencode(body)))
    return Response(text, media_type="application/json")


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


def encode_event(data: Any, name: str | None = None) -> bytes:
    """One server-sent event. JSON has no line break, so one `data` line holds it."""
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {json.dumps(data)}\n\n".encode()


class ByteStream(StreamingResponse):
    """Streams `first` and then `rest`. An error leaves the body unfinished, which every client notices."""

    def __init__(self, first: Any, rest: AsyncGenerator[Any], stall_seconds: float, media_type: str) -> None:
        self._first, self._rest, self._stall_seconds = first, rest, stall_seconds
        self._pieces = self._data()
        super().__init__(self._pieces, media_type=media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._rest), aclosing(self._pieces):
            try:
                with suppress(ClientDisconnect, TimeoutError):  # a client that stops reading is dropped
                    await cancel_on_disconnect(receive, self._send_all(send))
            except Exception as error:
                describe(error)  # logs a fault of ours, without its message

    async def _send_all(self, send: Send) -> None:
        async def send_body(data: bytes, more: bool) -> None:
            async with asyncio.timeout(self._stall_seconds):
                await send({"type": "http.response.body", "body": data, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async for data in self._pieces:
            await send_body(data, True)
        await send_body(b"", False)

    async def _data(self) -> AsyncGenerator[bytes]:
        yield self._first
        async for data in self._rest:
            yield data


class EventStream(ByteStream):
    """Streams `first`, then `rest`, then `[DONE]`. An error is sent as the last event instead."""

    def __init__(self, first: Any, rest: AsyncGenerator[Any], stall_seconds: float) -> None:
        super().__init__(first, rest, stall_seconds, "text/event-stream")
        self.headers.update(_UNBUFFERED)

    async def _data(self) -> AsyncGenerator[bytes]:
        yield encode_event(self._first)
        try:
            async for event in self._rest:
                yield encode_event(event)
            yield b"data: [DONE]\n\n"
        except Exception as error:
            yield encode_event(describe(error)[1])


class NamedEventStream(EventStream):
    """Streams events, each named by its `type`. There is no `[DONE]`, and errors must come as events."""

    async def _data(self) -> AsyncGenerator[bytes]:
        yield encode_event(self._first, self._first["type"])
        async for event in self._rest:
            yield encode_event(event, event["type"])
