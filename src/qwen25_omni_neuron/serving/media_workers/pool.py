"""Decodes media in other processes, so that a file that crashes or hangs its decoder costs one request."""

import asyncio
import math
import pickle
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from contextlib import AsyncExitStack, suppress
from signal import SIGABRT, SIGALRM, SIGBUS, SIGFPE, SIGILL, SIGPROF, SIGSEGV
from typing import TypeVar

from pebble import ProcessExpired, ProcessPool

from qwen25_omni_neuron.backends.pipe import encode
from qwen25_omni_neuron.errors import EngineError, InputError, OmniError
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder, PromptRecipe
from qwen25_omni_neuron.progress import log
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.http.errors import HttpError, internal_error
from qwen25_omni_neuron.serving.media_workers import worker
from qwen25_omni_neuron.serving.media_workers.supervisor import START_SECONDS, TICK_SECONDS, Supervisor

Result = TypeVar("Result")

BRIEF_SECONDS = 3  # of CPU time: enough for a photo or a spoken turn
PATIENCE = 10  # a job's wall-clock limit, as a multiple of its CPU limit
_CRASHES = (SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL)  # the signals that a bad file can cause


class NotBriefError(Exception):
    """A job has outrun its time in the worker that is kept for short work. Run it again as a long one."""


class MediaWorkers:
    """A pool of processes, each with a `PromptBuilder`. A worker whose job is cancelled is replaced.

    The last free worker of several gives a job only `BRIEF_SECONDS`, so long jobs never occupy them all.
    """

    def __init__(self, recipe: PromptRecipe, config: ServerConfig) -> None:
        self._config = config
        self._turns = asyncio.Semaphore(config.decode_workers)
        self._long_turns = asyncio.Semaphore(config.long_decodes)
        self._supervisor = Supervisor(recipe, config.decode_workers)

    @property
    def problem(self) -> str | None:
        """Why the workers cannot be started, for as long as that lasts."""
        return self._supervisor.problem

    def start(self) -> None:
        """Blocks until every worker is warm, or raises `EngineError`. Otherwise the first job starts them."""
        self._supervisor.pool()

    async def run(self, job: Callable[[PromptBuilder], Result], allowances: int = 1) -> Result:
        """Calls `job` in a worker. The job and its result must pickle, and it may be started twice.

        For a job that calls `renew_time`, `allowances` is the most time limits that it may use up in all.
        """
        with suppress(NotBriefError):
            return await self.attempt(job, False, allowances)
        return await self.attempt(job, True, allowances)

    async def attempt(
        self, job: Callable[[PromptBuilder], Result], long: bool, allowances: int = 1
    ) -> Result:
        """Starts `job` once. Unless it is `long`, it takes any free worker, and may raise `NotBriefError`."""
        async with AsyncExitStack() as turns:
            if long:
                await turns.enter_async_context(self._long_turns)
            await turns.enter_async_context(self._turns)
            brief = not long and self._long_turns.locked()
            if not long and not brief:
                await turns.enter_async_context(self._long_turns)
            pool, pickled = await asyncio.to_thread(lambda: (self._warm_pool(), _pickled(job)))
            try:
                result = await self._run_in(pool, pickled, brief, allowances)
            except worker.JobError as error:
                raise internal_error(*error.args) from None
            except (ProcessExpired, worker.OutOfMemoryError) as error:
                if brief and isinstance(error, ProcessExpired) and -error.exitcode in (SIGPROF, SIGALRM):
                    raise NotBriefError from None
                raise self._blame(error) from None
            except BrokenProcessPool:
                raise _unavailable("The media workers had to be restarted") from None
        return await asyncio.to_thread(pickle.loads, result)

    def close(self) -> None:
        """Ends the workers, even in the middle of a job."""
        self._supervisor.close()

    def _warm_pool(self) -> ProcessPool:
        try:
            return self._supervisor.pool()
        except EngineError as error:  # the supervisor has logged the cause, which may name the server's files
            message = "The server cannot start its media workers. Its log has the cause."
            raise HttpError(503, error.code, message) from None

    async def _run_in(self, pool: ProcessPool, job: bytes, brief: bool, allowances: int) -> bytes:
        seconds = min(self._config.decode_seconds, BRIEF_SECONDS if brief else math.inf)
        limits = worker.Limits(
            seconds, PATIENCE * seconds, self._config.decode_mib << 20, renewable=not brief
        )
        try:
            scheduled = pool.schedule(worker.run, (job, limits))
        except RuntimeError as error:  # pebble raises this if the pool has just broken
            raise BrokenProcessPool from error
        running = asyncio.wrap_future(scheduled)
        deadline = asyncio.get_running_loop().time() + allowances * limits.wall_seconds + START_SECONDS
        try:
            while not (await asyncio.wait([running], timeout=TICK_SECONDS))[0]:
                if asyncio.get_running_loop().time() > deadline:  # stuck, so the supervisor starts another
                    pool.stop()
                if not pool.active:  # pebble may never finish the jobs that it still had
                    raise BrokenProcessPool
            return running.result()
        finally:
            running.cancel()

    def _blame(self, error: Exception) -> OmniError:
        """Logs how a job ended, and returns a 400 only if its media can be the cause."""
        seconds = self._config.decode_seconds
        if isinstance(error, ProcessExpired) and -error.exitcode == SIGPROF:
            cause = f"passed its limit of {seconds:g} s of CPU time"
        elif isinstance(error, ProcessExpired) and -error.exitcode == SIGALRM:
            return _unavailable(f"A media worker has waited {PATIENCE * seconds:g} s for the CPU or a disk")
        elif isinstance(error, ProcessExpired):
            how = f"signal {-error.exitcode}" if error.exitcode < 0 else f"exit code {error.exitcode}"
            if -error.exitcode not in _CRASHES:
                return _unavailable(f"A media worker was ended ({how}), perhaps for lack of memory")
            cause = f"crashed ({how})"
        elif ulimit := error.args[0]:
            message = f"A media worker ran out of memory under the server's `{ulimit}`. Raise that limit."
            log.error("%s", message)
            return HttpError(500, "out_of_memory", message)
        else:
            cause = f"passed its limit of {self._config.decode_mib:,} MiB"
        log.warning("A request's media decoder %s.", cause)
        message = f"The media's decoder {cause}. Send a smaller file, or convert it to a common format."
        return InputError(message, code="decoder_failed")


def _unavailable(cause: str) -> HttpError:
    log.error("%s.", cause)
    return HttpError(503, "media_workers_failed", f"{cause}. Try again shortly.")


def _pickled(job: object) -> bytes:
    try:
        return encode(job)
    except RecursionError:
        raise InputError("The messages are nested too deeply. Remove the extra levels.") from None
