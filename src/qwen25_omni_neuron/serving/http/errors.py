"""Errors in OpenAI's shape."""

import logging
import traceback
from typing import Any

from fastapi.responses import Response

from qwen25_omni_neuron.errors import CompiledModelError, InputError, OmniError
from qwen25_omni_neuron.serving.http.wire import json_response

RETRY_SECONDS = 2

log = logging.getLogger("qwen25_omni_neuron")


class HttpError(OmniError):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message, code=code)
        self.status, self.param = status, param


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body. Clients retry a 5xx, so only what a retry could cure gets one."""
    if not isinstance(error, OmniError):
        # The message could quote a prompt, so the log gets the type and the place alone.
        frames = "".join(traceback.format_tb(error.__traceback__))
        log.error("A request failed with %s\n%s", type(error).__name__, frames)
        error = HttpError(
            500, "internal_error", "The server failed on this request. Its log has the details."
        )
    if isinstance(error, HttpError):
        status = error.status
    elif isinstance(error, InputError) or (
        isinstance(error, CompiledModelError) and error.code == "component_missing"
    ):
        status = 400
    else:
        status = 500
        log.error("A request failed with %s (%s)", type(error).__name__, error.code)
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = kinds.get(status, "server_error" if status >= 500 else "invalid_request_error")
    param = getattr(error, "param", None)
    return status, {"error": {"message": str(error), "type": kind, "param": param, "code": error.code}}


def error_response(error: Exception) -> Response:
    status, body = describe(error)
    headers = {"Retry-After": str(RETRY_SECONDS)} if status in (429, 503) else {}
    return json_response(body, status, {"WWW-Authenticate": "Bearer"} if status == 401 else headers)
