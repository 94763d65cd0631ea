"""Decodes media in other processes, so that a file that crashes or hangs its decoder costs one request."""

import asyncio
import multiprocessing
import pickle
import threading
from collections.abc import Callable
from typing import TypeVar

from pebble import ProcessExpired, ProcessPool

from qwen25_omni_neuron.backends.channel import encode
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder, PromptRecipe
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.media_workers import worker

Result = TypeVar("Result")

START_SECONDS = 120  # for a new worker to become ready


class MediaWorkers:
    """A pool of processes, each with a `PromptBuilder`. A worker whose job is cancelled is replaced."""

    def __init__(self, recipe: PromptRecipe, config: ServerConfig) -> None:
        self._recipe, self._config = recipe, config
        self._turns = asyncio.Semaphore(config.decode_workers)
        self._restarting = threading.Lock()
        self._start()

    async def run(self, job: Callable[[PromptBuilder], Result]) -> Result:
        """Calls `job` in a worker. The job and its result must pickle."""
        seconds, mib = self._config.decode_seconds, self._config.decode_mib
        async with self._turns:
            pool, pickled = await asyncio.to_thread(lambda: (self._working_pool(), _pickled(job)))
            try:
                async with asyncio.timeout(seconds + START_SECONDS) as wait_for_pool:
                    running = pool.schedule(worker.run, (pickled, seconds, mib << 20), timeout=seconds)
                    result = await asyncio.wrap_future(running)
            except (ProcessExpired, TimeoutError, worker.JobError) as error:
                if wait_for_pool.expired():  # the pool is stuck, so the next job starts another
                    pool.stop()
                    raise
                raise InputError(
                    f"The media's decoder crashed, or passed its limits of {seconds:g} s and {mib:,} MiB. "
                    "Send a smaller file, or convert it to a common format.",
                    code="decoder_failed",
                ) from error
        return await asyncio.to_thread(pickle.loads, result)

    def close(self) -> None:
        """Ends the workers, even in the middle of a job."""
        self._pool.stop()
        self._pool.join()

    def _start(self) -> None:
        # Workers are forked from a process that has the libraries loaded, so a new one is soon ready.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(worker.PRELOADED)
        self._pool = ProcessPool(self._config.decode_workers, 0, worker.start, [self._recipe], context)
        self._pool.schedule(int)  # a pool starts its workers with its first job

    def _working_pool(self) -> ProcessPool:
        """A pool breaks when a worker dies outside a job."""
        with self._restarting:
            if not self._pool.active:
                self.close()
                self._start()
            return self._pool


def _pickled(job: object) -> bytes:
    try:
        return encode(job)
    except RecursionError:
        raise InputError("The messages are nested too deeply. Remove the extra levels.") from None
