"""What every request and WebSocket passes first: the key, the browser's origin, and the body's size."""

import asyncio
import base64
import secrets
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.exposure import ip_address, is_loopback
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.http.responses import error_response

# A browser cannot set a WebSocket's headers, so it gives the key in a subprotocol. OpenAI's form holds only
# the characters of an HTTP token, and ours holds any key.
PLAIN_KEY, ENCODED_KEY = "openai-insecure-api-key.", "base64url-api-key."


class Guard:
    """ASGI middleware that checks the caller, limits the body, and answers errors that no route handled."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app, self._config = app, config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        headers, path = Headers(scope=scope), scope["path"].removeprefix(scope.get("root_path", ""))
        try:
            is_page_file = path.startswith("/page/") and scope.get("method") in ("GET", "HEAD")
            if path not in ("/", "/health", "/ping") and not is_page_file:
                self._check_caller(headers, scope)
            declared = headers.get("content-length", "")
            self._check_size(int(declared) if declared.isdecimal() else 0)
        except HttpError as error:
            await error_response(error)(scope, receive, send)
            return
        await self._run(scope, self._limited(receive) if scope["type"] == "http" else receive, send)

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs the app and answers unhandled errors. Uvicorn would log text that may quote a prompt."""
        started = False

        async def watched(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            await self._app(scope, receive, watched)
        except Exception as error:
            response = error_response(error)  # which logs it
            if not started:
                await response(scope, receive, send)

    def _check_caller(self, headers: Headers, scope: Scope) -> None:
        if key := self._config.api_key:
            # A key from a file ends in a newline, which no header can hold.
            if not _gives_key(key.strip().encode(), headers, scope.get("subprotocols", ())):
                raise HttpError(
                    401, "invalid_api_key", "Send this server's key as `Authorization: Bearer KEY`."
                )
        elif not self._config.allow_anonymous and _came_beyond_loopback(scope):
            raise HttpError(
                403,
                "loopback_only",
                "Without a key, this server answers only on loopback. Start it with --api-key or "
                "--allow-anonymous, which are api_key and allow_anonymous in a Ray Serve config.",
            )
        elif not self._is_own_site(headers):
            raise HttpError(
                403,
                "cross_site_request",
                "Without a key, this server answers no other site's page, and only at localhost or an "
                "IP address. Start it with --api-key.",
            )

    def _is_own_site(self, headers: Headers) -> bool:
        host, origin = headers.get("host", ""), headers.get("origin")
        if origin is not None and origin.partition("://")[2] != host:
            return False
        if origin is None and not is_loopback(self._config.host):
            return True
        # Against DNS rebinding: another site can point its name at this address, and so pass as same-origin.
        try:
            name = urlsplit(f"//{host}").hostname or "localhost"
        except ValueError:
            return False
        return name == "localhost" or ip_address(name) is not None

    def _limited(self, receive: Receive) -> Receive:
        size, complete = 0, False

        async def limited() -> Message:
            nonlocal size, complete
            try:
                message = await asyncio.wait_for(receive(), None if complete else self._config.stall_seconds)
            except TimeoutError:
                raise HttpError(408, "body_timeout", "The body stopped arriving. Send it again.") from None
            size, complete = size + len(message.get("body", b"")), not message.get("more_body")
            self._check_size(size)
            return message

        return limited

    def _check_size(self, size: int) -> None:
        limit = self._config.max_body_mib
        if size > limit << 20:
            raise HttpError(
                413, "body_too_large", f"The body is over this server's {limit} MiB. Send smaller media."
            )


def _came_beyond_loopback(scope: Scope) -> bool:
    """Whether the connection's local address is not loopback. Ray's proxy may not listen on `config.host`."""
    address = ip_address(scope["server"][0]) if scope.get("server") else None
    return address is not None and not address.is_loopback


def _gives_key(key: bytes, headers: Headers, subprotocols: Sequence[str]) -> bool:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    pairs = [(bearer, key)] if scheme.lower() == "bearer" else []
    for prefix, expected in ((PLAIN_KEY, key), (ENCODED_KEY, base64.urlsafe_b64encode(key).rstrip(b"="))):
        offered = [name.removeprefix(prefix) for name in subprotocols if name.startswith(prefix)]
        pairs += [(given, expected) for given in offered[:1]]  # so that one handshake cannot try many keys
    return any(secrets.compare_digest(given.encode("latin-1"), expected) for given, expected in pairs)
