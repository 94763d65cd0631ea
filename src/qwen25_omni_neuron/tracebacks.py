"""Keeps the place where an error happened, across processes and in the log."""

import traceback

from qwen25_omni_neuron.errors import EngineError, OmniError
from qwen25_omni_neuron.progress import log


class RemoteError(Exception):
    """What another process raised. Printing it shows that process's traceback."""

    frames = ""

    @classmethod
    def of(cls, error: BaseException) -> "RemoteError":
        """A copy of `error` that can always be pickled."""
        remote = cls(f"{type(error).__name__}: {error}")
        remote.add_note("".join(traceback.format_exception(error)).rstrip())
        remote.frames = frames_of(error)
        return remote


def frames_of(error: BaseException) -> str:
    """The tracebacks of an error and its causes, without their messages, which could quote a prompt."""
    if isinstance(error, RemoteError):
        return error.frames
    own = f"{''.join(traceback.format_tb(error.__traceback__))}{type(error).__name__}"
    return f"{frames_of(error.__cause__)}\nwhich caused\n{own}" if error.__cause__ else own


def log_failure(what: str, error: BaseException) -> None:
    """Logs where `what` failed, unless the error is one of ours whose message already tells all."""
    if not isinstance(error, OmniError) or (isinstance(error, EngineError) and error.__cause__):
        log.error("%s failed at:\n%s", what, frames_of(error))
