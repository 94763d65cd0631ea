"""The Ray Serve ingress, which every request passes on its way to a replica."""

import asyncio
from contextlib import suppress
from typing import Any

import ray
from fastapi import FastAPI, Request, WebSocket
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send
from starlette.websockets import WebSocketState

from qwen25_omni_neuron.serving.app import create_app, guarded_app
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.http.errors import HttpError, describe
from qwen25_omni_neuron.serving.http.logs import start_logging
from qwen25_omni_neuron.serving.http.metrics import Metrics
from qwen25_omni_neuron.serving.http.recorder import ID_HEADER
from qwen25_omni_neuron.serving.http.records import Record, current
from qwen25_omni_neuron.serving.http.responses import (
    cancel_on_disconnect,
    encode_event,
    error_response,
    json_response,
)
from qwen25_omni_neuron.serving.http.websockets import CLOSED, close_with_error
from qwen25_omni_neuron.serving.replicas.inbox import InboxAddress
from qwen25_omni_neuron.serving.replicas.liveness import ProxyWatch
from qwen25_omni_neuron.serving.replicas.ports import confine_grpc_port
from qwen25_omni_neuron.serving.replicas.routing import conversation_digests
from qwen25_omni_neuron.serving.replicas.shared_state import MergedMetrics, ask
from qwen25_omni_neuron.serving.responses.response import error_event
from qwen25_omni_neuron.serving.service import Service

HOLDER_SECONDS = 1  # to look up a conversation's replica; a longer wait costs more than a new prefill
_REQUEST_LINE = ("method", "scheme", "root_path", "path", "raw_path", "query_string", "http_version")
_FORWARDED = ("type", "headers", "subprotocols", *_REQUEST_LINE)


class Front:
    """Answers `/health`, `/ping` and `/metrics` for all replicas, and forwards all else to one."""

    def __init__(self, config: ServerConfig, replicas: Any, shared: Any) -> None:
        start_logging(config)
        confine_grpc_port()
        self._config, self._replicas, self._shared = config, replicas.options(stream=True), shared

    def __serve_build_asgi_app__(self) -> FastAPI:
        own = Metrics()  # of the requests that no replica reports
        app = guarded_app(self._config, own, create_app(Service(self._config)).routes, openapi_url=None)
        app.add_middleware(ProxyWatch)
        front = ray.get_runtime_context().current_actor  # for a replica to watch

        @app.api_route("/ping", methods=["GET", "POST"])
        @app.api_route("/health", methods=["GET", "HEAD"])
        async def health() -> Response:
            ready = bool(await ask(self._shared.reports.remote()))
            return json_response({"status": "ready" if ready else "loading"}, 200 if ready else 503)

        @app.get("/metrics")
        async def metrics() -> Response:
            counted = generate_latest(own.registry.restricted_registry(["qwen25_omni_requests_total"]))
            reports = await ask(self._shared.reports.remote()) or {}
            merged: Any = MergedMetrics(reports | {"front": counted.decode()})
            return Response(generate_latest(merged), media_type=CONTENT_TYPE_LATEST)

        @app.api_route("/{path:path}", methods=["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"])
        async def forward(http: Request) -> Response:
            digests = await conversation_digests(http.url.path, body := await http.body())
            earlier, holder = digests[:-1], None
            if earlier:
                holder = await ask(self._shared.find_holder.remote(earlier), HOLDER_SECONDS)
            replicas = self._replicas.options(session_id=holder or "")
            return _Forwarded(replicas, front, body, digests[-1] if digests else None)

        @app.websocket("/v1/realtime")
        async def realtime(websocket: WebSocket) -> None:
            await _relay_session(self._replicas, front, websocket)

        return app


def _handed_on(scope: Scope) -> Scope:
    """Returns the part of a scope that can go to a replica, which then reports the request under its id.

    Ray's proxy makes the request's id if the client gives none. If the server cannot use a client's id, the
    proxy still returns that id, beside the server's own.
    """
    record, portable = current.get() or Record(), {key: scope[key] for key in _FORWARDED if key in scope}
    record.handed_on = True
    return portable | {"headers": [(ID_HEADER.encode(), record.id.encode()), *scope.get("headers", ())]}


async def _relay_session(replicas: Any, front: Any, websocket: WebSocket) -> None:
    """Passes a WebSocket's messages both ways, until the replica ends the session or dies.

    Ray's proxy drops a WebSocket that leaves a ping unanswered for 20 s.
    """
    messages = replicas.converse.remote(front, _handed_on(websocket.scope))
    try:
        forwarding = asyncio.ensure_future(_forward_input(websocket, await anext(messages)))
        try:
            async for message in messages:
                with suppress(*CLOSED):  # the replica hears of it from the input
                    await websocket.send(message)
        finally:
            forwarding.cancel()
    except (RayError, RayServeException):
        error = HttpError(
            503, "replica_died", "The replica that had this session has stopped. Connect again."
        )
        await close_with_error(websocket, error)
    finally:
        messages.cancel()


async def _forward_input(websocket: WebSocket, inbox: InboxAddress) -> None:
    """Sends the client's messages to the replica in order, batching those that arrive during a call."""
    arrived: asyncio.Queue[Message] = asyncio.Queue()

    async def read() -> None:
        while websocket.client_state is not WebSocketState.DISCONNECTED:
            arrived.put_nowait(await websocket.receive())

    reading = asyncio.ensure_future(read())
    try:
        with suppress(RayError):  # `_relay_session` reports a dead replica
            while True:
                first = await arrived.get()
                await inbox.put([first, *(arrived.get_nowait() for _ in range(arrived.qsize()))])
    finally:
        reading.cancel()


class _Forwarded(Response):
    def __init__(self, replicas: Any, front: Any, body: bytes, conversation: str | None = None) -> None:
        super().__init__()
        self._replicas, self._front, self._request_body = replicas, front, body
        self._conversation = conversation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect, ConnectionError):
            await cancel_on_disconnect(receive, self._relay(scope, receive, send))

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        messages = self._replicas.answer.remote(
            self._front, _handed_on(scope), self._request_body, self._conversation
        )
        start, sent, complete = None, 0, False
        try:
            async for message in messages:
                if message["type"] == "http.response.start":
                    start = message  # held back, so that a death before the body still gets its status
                    continue
                if start and not sent:
                    await send(start)
                sent, complete = sent + 1, not message.get("more_body")
                await send(message)
        except (RayError, RayServeException):
            if complete:
                return
            error = HttpError(
                503, "replica_died", "The replica that had this request has stopped. Send it again."
            )
            if not (start and sent):
                await error_response(error)(scope, receive, send)
            elif Headers(raw=start["headers"]).get("content-type", "").startswith("text/event-stream"):
                named = scope["path"].endswith("/v1/responses")  # whose events are numbered, one a message
                data = error_event(error, sent) if named else describe(error)[1]
                event = encode_event(data, data.get("type"))
                await send({"type": "http.response.body", "body": event})
            else:  # the body is left unfinished, so the client sees a broken transfer and not a short file
                describe(error)
        finally:
            messages.cancel()
