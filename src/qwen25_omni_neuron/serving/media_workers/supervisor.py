"""Keeps a pool of warm workers running, and records the reason when they cannot start."""

import multiprocessing
import threading
import time
from concurrent.futures import Future
from multiprocessing.connection import Connection

from pebble import ProcessPool

from qwen25_omni_neuron.background import in_background
from qwen25_omni_neuron.errors import EngineError
from qwen25_omni_neuron.inputs.prompt.builder import PromptRecipe
from qwen25_omni_neuron.progress import log
from qwen25_omni_neuron.serving.media_workers import worker

START_SECONDS = 120  # for a new worker to become ready
RETRY_SECONDS = 5  # between attempts to start
TICK_SECONDS = 0.1


class Supervisor:
    """A thread that replaces the pool when it breaks, as it does when a worker dies outside a job."""

    def __init__(self, recipe: PromptRecipe, count: int) -> None:
        self._recipe, self._count = recipe, count
        self.problem: str | None = None  # why the latest attempt to start failed
        self._current: ProcessPool | None = None
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._thread: Future[None] | None = None

    def pool(self) -> ProcessPool:
        """Blocks until the workers are warm, or raises why they cannot start. The first call starts them."""
        with self._changed:
            self._thread = self._thread or in_background(self._supervise, "media-supervisor")
            while self._is_open() and not self.problem:
                if self._current and self._current.active:
                    return self._current
                self._changed.wait(TICK_SECONDS)
            raise EngineError(self.problem or "The media workers are closed.", code="media_workers_failed")

    def close(self) -> None:
        """Ends the workers, even in the middle of a job."""
        self._closed.set()
        if self._thread:
            self._thread.result()

    def _is_open(self) -> bool:
        """False once closed or once Python is exiting. A worker started during the exit would hang it."""
        return not self._closed.is_set() and threading.main_thread().is_alive()

    def _supervise(self) -> None:
        while self._is_open():
            try:
                self._run_pool()
            except Exception as error:
                cause = error if isinstance(error, EngineError) else f"{error.__cause__ or error!r}."
                problem = f"The media workers cannot start: {cause}"
                if problem != self.problem:
                    log.error("%s", problem)
                self._publish(None, problem)
                self._closed.wait(RETRY_SECONDS)

    def _run_pool(self) -> None:
        """Starts a pool, and returns once it has broken or is to be closed."""
        # Workers are forked from a process that has the libraries loaded, so a new one is soon ready.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(worker.PRELOADED)
        reports, sender = context.Pipe(duplex=False)
        pool = ProcessPool(self._count, 0, worker.start, [self._recipe, sender], context)
        with reports, sender:
            try:
                self._wait_until_warm(pool, reports)
                self._publish(pool, None)
                while self._is_open() and pool.active:
                    if reports.poll(TICK_SECONDS):
                        reports.recv()  # from a replacement worker; a failed start breaks the pool
                if self._is_open():
                    log.warning("A media worker has died or is stuck, so all of them are started again.")
            finally:
                self._publish(None, self.problem)
                pool.stop()
                pool.join()

    def _wait_until_warm(self, pool: ProcessPool, reports: Connection) -> None:
        pool.schedule(int)  # a pool starts its workers with its first job
        deadline, warm = time.monotonic() + START_SECONDS, 0
        while warm < self._count and self._is_open():
            active = pool.active  # read before polling, so that a dying worker's report is not missed
            if reports.poll(TICK_SECONDS):
                if cause := reports.recv():
                    raise EngineError(cause)
                warm += 1
            elif not active:
                raise EngineError("One died as it started. Check the free memory and `ulimit -a`.")
            elif time.monotonic() > deadline:
                raise EngineError(f"They were not ready within {START_SECONDS:g} s. Check the host's load.")

    def _publish(self, pool: ProcessPool | None, problem: str | None) -> None:
        with self._changed:
            self._current, self.problem = pool, problem
            self._changed.notify_all()
