"""The ingress. Ray picks the replica; this only words a replica's death, and answers for all of them."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.http.errors import HttpError, describe, error_response
from qwen25_omni_neuron.serving.http.guard import Guard
from qwen25_omni_neuron.serving.http.responses import Watched
from qwen25_omni_neuron.serving.http.wire import json_response, server_event
from qwen25_omni_neuron.serving.replicas.board import MergedMetrics, ask

_FORWARDED = (
    "type",
    "http_version",
    "method",
    "scheme",
    "path",
    "raw_path",
    "root_path",
    "query_string",
    "headers",
)


class Front:
    def __init__(self, config: ServerConfig, replicas: Any, board: Any) -> None:
        self._config, self._replicas, self._board = config, replicas.options(stream=True), board

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        app.add_middleware(Guard, config=self._config)

        @app.get("/health")
        async def health() -> Response:
            ready = bool(await ask(self._board.reports.remote()))
            return json_response({"status": "ready" if ready else "loading"}, 200 if ready else 503)

        @app.get("/metrics")
        async def metrics() -> Response:
            merged: Any = MergedMetrics(await ask(self._board.reports.remote()) or {})
            return Response(generate_latest(merged), media_type=CONTENT_TYPE_LATEST)

        @app.api_route("/{path:path}", methods=["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"])
        async def forward(http: Request) -> Response:
            try:
                return _Forwarded(self._replicas, await http.body())
            except HttpError as error:
                return error_response(error)
            except ClientDisconnect:
                return Response(status_code=400)

        return app


class _Forwarded(Watched):
    def __init__(self, replicas: Any, body: bytes) -> None:
        super().__init__()
        self._replicas, self._request_body = replicas, body

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        messages = self._replicas.answer.remote(
            {key: scope[key] for key in _FORWARDED if key in scope}, self._request_body
        )
        start, streaming, complete = None, False, False
        try:
            async for message in messages:
                if message["type"] == "http.response.start":
                    start = message  # held back, so that a death before the body still gets its status
                    continue
                if start and not streaming:
                    await send(start)
                streaming, complete = True, not message.get("more_body")
                await send(message)
        except (RayError, RayServeException):
            if complete:
                return
            error = HttpError(
                503, "replica_died", "The replica that had this request has stopped. Send it again."
            )
            if streaming:
                await send({"type": "http.response.body", "body": server_event(describe(error)[1])})
            else:
                await error_response(error)(scope, receive, send)
        finally:
            messages.cancel()
