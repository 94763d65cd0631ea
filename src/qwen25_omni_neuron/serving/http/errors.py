"""Errors in OpenAI's shape."""

import json
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from qwen25_omni_neuron.errors import CompiledModelError, InputError, OmniError
from qwen25_omni_neuron.progress import log
from qwen25_omni_neuron.serving.http.records import current

Body = TypeVar("Body", bound=BaseModel)


class HttpError(OmniError):
    """An error with its own HTTP status. `param` names the field at fault."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message, code=code, option=param)
        self.status = status


def unsupported(name: str, cure: str = "Leave it out") -> HttpError:
    """Refuses an option that this server lacks."""
    name = name[:100]
    return HttpError(400, "unsupported_option", f"This server does not support {name!r}. {cure}.", name)


def validated(model: type[Body], raw: Any) -> Body:
    """Checks a body against a pydantic model, and refuses it by its first bad field."""
    try:
        return model.model_validate(raw)
    except ValidationError as error:
        # `errors()` would stop all threads for seconds on a long list of bad items.
        listed = error.json(include_url=False, include_context=False, include_input=False)
        first, _ = json.JSONDecoder().raw_decode(listed, 1)
        # After a field that has several types, pydantic names the first that it tried.
        param = ".".join(str(key) for key in first["loc"] if key not in ("str", "bool"))[:100] or None
        raise HttpError(400, "invalid_option", f"{param or 'The body'}: {first['msg']}.", param) from None


@contextmanager
def spelled_as(spellings: Mapping[str, str]) -> Iterator[None]:
    """Makes an error raised inside name its option as the client wrote it."""
    try:
        yield
    except OmniError as error:
        error.respell(spellings)
        raise


def internal_error(kind: str, frames: str) -> HttpError:
    """Logs a bug's type and traceback, but not its text, which may quote a prompt. Returns the 500."""
    log.error("A request failed with %s\n%s", kind, frames)
    return HttpError(500, "internal_error", "The server failed on this request. Its log has the details.")


def describe(error: Exception, *, fatal: bool = True) -> tuple[int, dict[str, Any]]:
    """Returns an error's status and body. With `fatal`, also records the error as the request's outcome.

    Clients retry a 5xx, so only what a retry could cure gets one.
    """
    if not isinstance(error, OmniError):
        error = internal_error(type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    if isinstance(error, HttpError):
        status = error.status
    elif isinstance(error, InputError) or (
        isinstance(error, CompiledModelError) and error.code == "component_missing"
    ):
        status = 400
    else:
        status = 500
        cause = f": {error}" if error.code == "cannot_write" else ""  # another message could quote a prompt
        log.error("A request failed with %s (%s)%s", type(error).__name__, error.code, cause)
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = kinds.get(status, "server_error" if status >= 500 else "invalid_request_error")
    body = {"message": str(error), "type": kind, "param": error.option, "code": error.code}
    if record := current.get():
        body["request_id"] = record.id
        if fatal:
            record.fail(status, error.code)
    return status, {"error": body}
