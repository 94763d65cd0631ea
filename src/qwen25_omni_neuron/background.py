"""Runs work on daemon threads, which the process does not wait for at exit."""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

Result = TypeVar("Result")


def in_background(work: Callable[[], Result], name: str | None = None) -> Future[Result]:
    """Runs `work` on a daemon thread. Python would wait for an executor's thread at exit."""
    done, job = _job(work)
    threading.Thread(target=job, name=name, daemon=True).start()
    return done


class WorkQueue:
    """Runs functions in order on one daemon thread, which ends once the queue is no longer referred to."""

    def __init__(self, name: str) -> None:
        self._jobs = queue.SimpleQueue[Callable[[], None] | None]()
        threading.Thread(target=_run_jobs, args=(self._jobs,), name=name, daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False  # closing a model at exit still needs it

    def submit(self, work: Callable[..., Result], *arguments: object) -> Future[Result]:
        """Queues a call of `work`."""
        done, job = _job(partial(work, *arguments))
        self._jobs.put(job)
        return done

    def drain(self) -> None:
        """Waits for all that has been queued."""
        self.submit(lambda: None).result()


def _job(work: Callable[[], Result]) -> tuple[Future[Result], Callable[[], None]]:
    done: Future[Result] = Future()
    done.set_running_or_notify_cancel()  # so that one waiter who gives up cannot cancel it for the rest

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    return done, run


def _run_jobs(jobs: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    while job := jobs.get():
        job()
        del job  # it may hold a model's weights
