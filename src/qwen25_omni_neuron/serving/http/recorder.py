"""Gives each request an id and a record, and reports the record when the request ends."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qwen25_omni_neuron.progress import log
from qwen25_omni_neuron.serving.http.metrics import Metrics
from qwen25_omni_neuron.serving.http.records import (
    CLIENT_LEFT,
    SESSION_PARTS,
    Record,
    current,
    new_request_id,
)

ID_HEADER = "x-request-id"
_USABLE_ID = re.compile(r"[!-~]{1,128}")
_ROUTINE = re.compile(r"/(|health|ping|metrics|page/.*)")  # their lines would drown the rest
_MODEL_ROUTES = ("/v1/", "/invocations", "/tokenize")
_STARTS = ("http.response.start", "websocket.http.response.start", "websocket.accept")
_BODIES = ("http.response.body", "websocket.http.response.body")


def report(record: Record, metrics: Metrics) -> None:
    """Counts a request that has ended, and writes its line."""
    record.mark("total")
    status, error = (record.status, record.error) if record.status else (CLIENT_LEFT, "client_left")
    metrics.requests.labels(record.route, status).inc()
    if _ROUTINE.fullmatch(record.route) and status in (200, 503):
        level = logging.DEBUG
    elif status < 400 or status == CLIENT_LEFT:
        level = logging.INFO
    else:
        level = logging.WARNING if status < 500 else logging.ERROR
    fields = {
        "id": record.id,
        "route": record.route,
        "status": status,
        "error": error,
        "response_id": record.response_id,
        **{f"{kind}_tokens": count for kind, count in record.tokens.items()},
        **{f"{name}_seconds": round(seconds, 3) for name, seconds in record.seconds.items()},
    }
    log.log(level, "request", extra={"fields": {k: v for k, v in fields.items() if v is not None}})


class Recorder:
    """The outermost ASGI middleware. It gives each request an id and a `Record`, and reports its outcome."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: Sequence[Any], proxy_echoes: bool) -> None:
        """`proxy_echoes` says that a proxy puts the request's own id header on each HTTP response."""
        self._app, self._metrics, self._routes, self._proxy_echoes = app, metrics, routes, proxy_echoes
        names = [*(route.path_format for route in routes), *SESSION_PARTS.values()]
        metrics.start_at_zero(name for name in names if name.startswith(_MODEL_ROUTES))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        given = Headers(scope=scope).get(ID_HEADER, "")
        record = Record(self._route_of(scope), given if _USABLE_ID.fullmatch(given) else new_request_id())
        echoed = self._proxy_echoes and record.id == given
        status, complete = None, False

        async def watched(message: Message) -> None:
            nonlocal status, complete
            if message["type"] in _STARTS:
                status = message.get("status", 101)
                headers = [each for each in message.get("headers") or () if each[0] != ID_HEADER.encode()]
                if not (echoed and scope["type"] == "http"):
                    headers.append((ID_HEADER.encode(), record.id.encode()))
                message = {**message, "headers": headers}
            await send(message)
            complete |= status == 101 or (message["type"] in _BODIES and not message.get("more_body"))

        token = current.set(record)
        try:
            await self._app(scope, receive, watched)
        finally:
            if complete and not record.error:
                record.status = status
            if record.error or not record.handed_on:
                report(record, self._metrics)
            current.reset(token)

    def _route_of(self, scope: Scope) -> str:
        """Returns the route's pattern. The raw path is client text, and would make unbounded labels."""
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        return next((route.path_format for route in self._routes if route.path_regex.match(path)), "other")
