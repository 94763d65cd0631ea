"""Whether the server takes requests, and the way to end all that are running."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

from qwen25_omni_neuron.serving.http.errors import HttpError

Result = TypeVar("Result")
_NOT_READY = {"loading": "is still loading", "stopping": "is stopping", "failed": "has lost its engine"}


class Lifecycle:
    """The server's state. It is "loading", then "ready", and last "stopping" or "failed"."""

    def __init__(self) -> None:
        self.state = "loading"
        self._aborted: asyncio.Future[HttpError] | None = None

    def check_ready(self) -> None:
        """Refuses a request with 503 unless the server is ready."""
        if self.state != "ready":
            message = f"The server {_NOT_READY[self.state]}. Try again shortly."
            raise HttpError(503, f"server_{self.state}", message)

    def fail(self, problem: str) -> None:
        """Ends every running request, because the engine has stopped."""
        self.state = "failed"
        self.abort(HttpError(503, "engine_failed", f"The engine has stopped: {problem}"))

    def abort(self, error: HttpError) -> None:
        """Ends every running request with `error`. Only the first call counts."""
        if not self._abort_future().done():
            self._abort_future().set_result(error)

    async def unless_aborted(self, work: Awaitable[Result]) -> Result:
        """Awaits `work`, or raises the error given to `abort`, since a hung engine never returns."""
        result, aborted = asyncio.ensure_future(work), self._abort_future()
        either: list[asyncio.Future[Any]] = [result, aborted]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if aborted.done():
                error = aborted.result()
                raise HttpError(error.status, error.code, str(error))
            return result.result()
        finally:
            result.cancel()

    def _abort_future(self) -> "asyncio.Future[HttpError]":
        self._aborted = self._aborted or asyncio.get_running_loop().create_future()
        return self._aborted
