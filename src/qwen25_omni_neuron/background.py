"""Work that nobody should have to wait for when the process ends."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def in_background(work: Callable[[], Result], name: str | None = None) -> Future[Result]:
    """Runs `work` on a daemon thread. Python would wait for an executor's thread at exit."""
    done: Future[Result] = Future()
    done.set_running_or_notify_cancel()  # so that one waiter who gives up cannot cancel it for the rest

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return done
