"""The engine: the thread that runs the dispatcher, and the methods that other threads call."""

import os
import queue
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from qwen25_omni_neuron.components.settings import SPEECH_COMPONENTS
from qwen25_omni_neuron.components.vocoder.threads import use_one_thread
from qwen25_omni_neuron.engine.dispatcher import RECHECK_SECONDS, Dispatcher, in_foreground, own_copy
from qwen25_omni_neuron.engine.executor import Executor
from qwen25_omni_neuron.engine.host_pool import HostPool, free_cores
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.errors import EngineError, InputError
from qwen25_omni_neuron.layers.kv_cache import BLOCK_ROWS
from qwen25_omni_neuron.tracebacks import log_failure


@dataclass(frozen=True)
class Health:
    """How the engine is doing now."""

    problem: str | None  # why no request can run any more
    busy_seconds: float  # how long the device's call or the engine's step in progress has taken
    running: int
    waiting: int
    device_seconds: dict[str, float]  # in each component's calls, since the load


@dataclass(frozen=True)
class Info:
    """What the loaded model offers."""

    name: str  # as it was given to `compile`
    max_model_len: int
    slots: int
    voices: list[str]


class Engine:
    """Runs requests on a model. Any thread may call its methods."""

    def __init__(self, model: Model) -> None:
        self.model = model
        host = HostPool(free_cores(model.settings.uses_neuron), on_done=self.wake)
        self._executor = Executor(on_done=self.wake)
        self._dispatcher = Dispatcher(model.settings, self._executor, host, time.perf_counter, self._stop)
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe in a finalizer
        self._busy_since: float | None = None
        self._stopped: EngineError | None = None
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._loop, name="qwen25-omni-engine", daemon=True)
        self._thread.start()

    @property
    def max_voices(self) -> int | None:
        """The most spoken requests that run at once, where that is limited."""
        return self._dispatcher.max_voices

    @max_voices.setter
    def max_voices(self, limit: int | None) -> None:
        self._dispatcher.max_voices = limit
        self.wake()

    def load(self, *names: str) -> list[Future[Any]]:
        """Starts loading components, as `Model.load` does. If a rank dies of it, the engine stops."""
        loads = self.model.load(*names)
        for load in loads:
            load.add_done_callback(self._stop_if_a_rank_died)
        return loads

    def submit(self, request: Request) -> None:
        """Queues a request whose pipeline is wired. Its events go to its sink."""
        self._dispatcher.waiting.append(request)
        self.wake()
        self.check_open()  # afterwards, so that a request cannot slip in unseen as the engine stops

    def abort(self, request: Request) -> None:
        """Stops a request's work and frees its slot. Its sink gets no last event."""
        request.aborted = True
        self.wake()

    def wake(self) -> None:
        """Wakes the engine's thread. Call it after changing something that a stage waits for."""
        self._wakes.put(None)

    def health(self) -> Health:
        """Reports whether the engine works, and how full it is."""
        now, stopped = time.perf_counter(), self._stopped
        busy = now - min(now, self._busy_since or now, self._executor.busy_since or now)
        running, waiting = in_foreground(self._dispatcher.running), in_foreground(self._dispatcher.waiting)
        problem = str(stopped) if stopped else self.model.problem()
        seconds = dict.fromkeys(self.model.settings.components, 0.0) | dict(self._executor.seconds)
        return Health(problem, busy, len(running), len(waiting), seconds)

    def cache_usage(self) -> dict[str, dict[str, int]]:
        """The tokens' worth of each decoder's KV cache that is in use, cached or empty."""
        return {
            name: {state: blocks * BLOCK_ROWS for state, blocks in cache.pool.usage._asdict().items()}
            for name, cache in self._dispatcher.caches.decoders.items()
            if name in self.model.settings.components
        }

    def info(self) -> Info:
        """Describes the model. The first call reads its voices from disk."""
        model, voices = self.model, []
        if set(SPEECH_COMPONENTS) <= set(model.settings.components):
            with suppress(InputError):  # a request for speech will be told why
                voices = list(model.weights.voices)
        return Info(
            model.manifest.checkpoint.name, model.settings.max_model_len, model.settings.max_num_seqs, voices
        )

    def check_open(self) -> None:
        """Raises `EngineError` if no request can run."""
        self.check_process()
        if self._stopped:
            raise own_copy(self._stopped)

    def check_process(self) -> None:
        """Raises `EngineError` in a forked child, which has none of the engine's threads."""
        if os.getpid() != self._process:
            raise EngineError(
                "This model was loaded before the process forked, so it cannot run here. Use threads, or "
                "start workers with multiprocessing's 'spawn' method and load the model in each.",
                code="forked",
            )

    def close(self) -> None:
        """Ends every request with an error, and frees the weights. In a forked child it does nothing."""
        if os.getpid() == self._process:
            self._stop(EngineError("This model is closed. Load it again.", code="closed"))
            # The garbage collector may call this on one of the engine's own threads.
            if not threading.current_thread().name.startswith("qwen25-omni-"):
                self._thread.join()

    def _stop(self, reason: EngineError) -> None:
        self._stopped = self._stopped or reason
        self.wake()

    def _stop_if_a_rank_died(self, load: Future[Any]) -> None:
        if isinstance(error := load.exception(), EngineError) and error.code == "rank_died":
            self._stop(error)

    def _loop(self) -> None:
        dispatcher = self._dispatcher
        use_one_thread()
        try:
            idle = False
            while not self._stopped:
                if idle:
                    has_requests = dispatcher.waiting or dispatcher.running
                    with suppress(queue.Empty):
                        self._wakes.get(timeout=RECHECK_SECONDS if has_requests else None)
                while not self._wakes.empty():
                    self._wakes.get()
                self._busy_since = time.perf_counter()
                idle = not (self._stopped or dispatcher.step())
                self._busy_since = None
        except BaseException as error:
            log_failure("The engine", error)
            failure = EngineError(f"The engine failed ({error!r}). Load the model again.")
            failure.__cause__ = error
            self._stop(failure)
        dispatcher.close(self._stopped)
        self.model.close()
