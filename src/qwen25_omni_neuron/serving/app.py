"""Builds the FastAPI app and its routes."""

import asyncio
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import PlainTextResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import TypeAdapter
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import BaseRoute, Route, WebSocketRoute

from qwen25_omni_neuron import __version__
from qwen25_omni_neuron.errors import OmniError
from qwen25_omni_neuron.inputs.sources.opening import using_tmpdir
from qwen25_omni_neuron.serving.chat.completion import Completion
from qwen25_omni_neuron.serving.chat.request import ChatBody, parse_chat
from qwen25_omni_neuron.serving.chat.score import ScoreBody, score
from qwen25_omni_neuron.serving.chat.tokenize import TokenizeBody, tokenize
from qwen25_omni_neuron.serving.completions.request import CompletionsBody, parse_completions
from qwen25_omni_neuron.serving.completions.response import TextCompletion
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.http.guard import Guard
from qwen25_omni_neuron.serving.http.json_parsing import parse_json
from qwen25_omni_neuron.serving.http.metrics import Metrics
from qwen25_omni_neuron.serving.http.recorder import Recorder
from qwen25_omni_neuron.serving.http.records import CLIENT_LEFT
from qwen25_omni_neuron.serving.http.responses import (
    EventStream,
    NamedEventStream,
    cancel_on_disconnect,
    error_response,
    json_response,
    long_json_response,
)
from qwen25_omni_neuron.serving.page.routes import add_page
from qwen25_omni_neuron.serving.realtime.route import RealtimeRoute
from qwen25_omni_neuron.serving.responses.request import ResponsesBody, parse_responses
from qwen25_omni_neuron.serving.responses.response import ModelResponse
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.serving.speech.request import SpeechBody, parse_speech
from qwen25_omni_neuron.serving.speech.response import speech_response
from qwen25_omni_neuron.serving.transcription.request import form_schema, read_form
from qwen25_omni_neuron.serving.transcription.response import transcription_response


def guarded_app(
    config: ServerConfig, metrics: Metrics, forwarded: Sequence[BaseRoute] = (), **settings: Any
) -> FastAPI:
    """Makes an app with no routes yet, which checks and logs each request and sends OpenAI's error format.

    Ray's ingress has one catch-all route, so it passes the real ones as `forwarded`, to label metrics.
    """
    # FastAPI's own docs pages load scripts from outside, so only the schema is served.
    app = FastAPI(title="qwen25-omni", version=__version__, docs_url=None, redoc_url=None, **settings)
    app.add_middleware(Guard, config=config)
    app.add_middleware(Recorder, metrics, forwarded or app.routes, proxy_echoes=bool(forwarded))
    for kind in (OmniError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _on_error)
    return app


def create_app(service: Service) -> FastAPI:
    """Makes the app that answers every route from `service`."""
    app = guarded_app(service.config, service.metrics)

    @app.post("/invocations", openapi_extra=_body_schema(ChatBody))  # SageMaker's name for it
    @app.post("/v1/chat/completions", openapi_extra=_body_schema(ChatBody))
    async def chat_completions(http: Request) -> Response:
        service.lifecycle.check_ready()
        request = await parse_chat(await _json_body(http), service)
        completion = Completion(service, request)
        if not request.stream:
            return json_response(await cancel_on_disconnect(http.receive, completion.whole()))
        chunks = completion.chunks()
        first = await cancel_on_disconnect(http.receive, anext(chunks))  # early errors get an HTTP status
        return EventStream(first, chunks, service.config.stall_seconds)

    @app.post("/v1/responses", openapi_extra=_body_schema(ResponsesBody))
    async def responses(http: Request) -> Response:
        service.lifecycle.check_ready()
        request = await parse_responses(await _json_body(http), service)
        response = ModelResponse(service, request)
        if not request.chat.stream:
            return json_response(await cancel_on_disconnect(http.receive, response.whole()))
        events = response.events()
        first = await cancel_on_disconnect(http.receive, anext(events))
        return NamedEventStream(first, events, service.config.stall_seconds)

    @app.post("/v1/completions", openapi_extra=_body_schema(CompletionsBody))
    async def completions(http: Request) -> Response:
        service.lifecycle.check_ready()
        request = await parse_completions(await _json_body(http), service)
        completion = TextCompletion(service, request)
        if not request.stream:
            return await long_json_response(await cancel_on_disconnect(http.receive, completion.whole()))
        chunks = completion.chunks()
        first = await cancel_on_disconnect(http.receive, anext(chunks))
        return EventStream(first, chunks, service.config.stall_seconds)

    @app.post("/v1/score", openapi_extra=_body_schema(ScoreBody))
    async def score_choices(http: Request) -> Response:
        service.lifecycle.check_ready()
        body = await _json_body(http)
        return json_response(await cancel_on_disconnect(http.receive, score(body, service)))

    @app.post("/tokenize", openapi_extra=_body_schema(TokenizeBody))
    async def count_tokens(http: Request) -> Response:
        service.lifecycle.check_ready()
        body = await _json_body(http)
        return json_response(await cancel_on_disconnect(http.receive, tokenize(body, service)))

    async def transcribe(http: Request, translate: bool) -> Response:
        service.lifecycle.check_ready()
        with using_tmpdir():  # a large upload passes through it
            file, fields = await read_form(http)
        return await cancel_on_disconnect(
            http.receive, transcription_response(service, file, fields, translate)
        )

    @app.post("/v1/audio/transcriptions", openapi_extra=form_schema())
    async def transcriptions(http: Request) -> Response:
        return await transcribe(http, translate=False)

    @app.post("/v1/audio/translations", openapi_extra=form_schema())
    async def translations(http: Request) -> Response:
        return await transcribe(http, translate=True)

    @app.post("/v1/audio/speech", openapi_extra=_body_schema(SpeechBody))
    async def speech(http: Request) -> Response:
        service.lifecycle.check_ready()
        body = await asyncio.to_thread(parse_speech, await _json_body(http))
        return await cancel_on_disconnect(http.receive, speech_response(service, body))

    app.add_api_websocket_route("/v1/realtime", RealtimeRoute(service).serve)

    @app.get("/v1/models")
    async def models() -> Response:
        service.lifecycle.check_ready()
        cards = [_model_card(service, name) for name in service.model_names]
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.lifecycle.check_ready()
        service.check_model(name)
        return json_response(_model_card(service, name))

    @app.post("/ping")
    @app.get("/ping")
    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        status = service.health
        return json_response({"status": status}, 200 if status == "ready" else 503)

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    add_page(app)
    return app


def _model_card(service: Service, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": service.created,
        "owned_by": "qwen25-omni-neuron",
        "max_model_len": service.info.max_model_len,
        "voices": service.info.voices,
        "max_body_mib": service.config.max_body_mib,
    }


async def _json_body(http: Request) -> Any:
    body = b"".join([chunk async for chunk in http.stream()])  # `http.body` would cache the bytes
    try:
        return await parse_json(body)
    except (ValueError, RecursionError) as error:
        raise HttpError(400, "invalid_json", f"The body is not JSON that can be read: {error}.") from None


def _body_schema(body: Any) -> dict[str, Any]:
    """Returns a body's OpenAPI schema. FastAPI cannot infer it, because the routes parse their own JSON."""
    schema = TypeAdapter(body).json_schema()
    parts = schema.pop("$defs")

    def inlined(node: Any) -> Any:
        if isinstance(node, dict):
            node = parts[node["$ref"].split("/")[-1]] if "$ref" in node else node
            return {key: inlined(value) for key, value in node.items()}
        return list(map(inlined, node)) if isinstance(node, list) else node

    return {"requestBody": {"required": True, "content": {"application/json": {"schema": inlined(schema)}}}}


def _routes(app: FastAPI) -> list[str]:
    """Each route's method and path, without the page's files."""
    return [
        f"{min(route.methods or ()) if isinstance(route, Route) else 'WebSocket'} {route.path_format}"
        for route in app.routes
        if isinstance(route, Route | WebSocketRoute) and not route.path.startswith("/page/")
    ]


async def _on_error(http: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return error_response(HttpError(CLIENT_LEFT, "client_left", "The client has gone."))
    if not isinstance(error, HTTPException):
        return error_response(error)
    code = {404: "not_found", 405: "method_not_allowed"}.get(error.status_code, "invalid_request")
    routes = f" This server has {', '.join(_routes(http.app))}." if error.status_code in (404, 405) else ""
    response = error_response(HttpError(error.status_code, code, f"{error.detail}.{routes}"))
    response.headers.update(error.headers or {})
    return response
