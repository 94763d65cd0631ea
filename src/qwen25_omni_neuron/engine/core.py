"""The engine: one thread that admits requests, advances their stages and keeps the device busy."""

import copy
import os
import queue
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from qwen25_omni_neuron.components.calls import Call
from qwen25_omni_neuron.components.settings import SPEECH_COMPONENTS
from qwen25_omni_neuron.engine.channels import Until
from qwen25_omni_neuron.engine.executor import Executor
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.prefix_cache import PrefixCache
from qwen25_omni_neuron.engine.request import ADMITTED, Request, Stage
from qwen25_omni_neuron.engine.scheduler import ReadyCall, pick
from qwen25_omni_neuron.errors import EngineError, InputError, OmniError

FATAL_CODES = ("rank_died", "device_error")  # after these, no request can run


@dataclass(frozen=True)
class Health:
    """How the engine is doing now."""

    problem: str | None  # why no request can run any more
    busy_seconds: float  # how long the step in progress has taken
    running: int
    waiting: int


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
        self.max_voices: int | None = None  # spoken requests that run at once, where that is limited
        chunk = max(tokens for tokens, _ in model.settings.buckets.thinker_prefill)
        self._slots = PrefixCache(model.settings.max_num_seqs, chunk)
        self._device, self._host = Executor(), Executor(workers=1, on_done=self.wake)
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe in a finalizer
        self._waiting: list[Request] = []  # other threads only append to it
        self._running: list[Request] = []
        self._busy_since: float | None = None
        self._stopped: EngineError | None = None
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._loop, name="qwen25-omni-engine", daemon=True)
        self._thread.start()

    def load(self, *names: str) -> list[Future[Any]]:
        """Starts loading components, as `Model.load` does. If a rank dies of it, the engine stops."""
        loads = self.model.load(*names)
        for load in loads:
            load.add_done_callback(self._stop_if_a_rank_died)
        return loads

    def submit(self, request: Request) -> None:
        """Queues a request whose pipeline is wired. Its events go to its sink."""
        self._waiting.append(request)
        self.wake()
        self.check_open()  # afterwards, so that a request cannot slip in unseen as the engine stops

    def abort(self, request: Request) -> None:
        """Stops a request's work and frees its slot. Its sink gets no last event."""
        request.aborted = True
        self.wake()

    def wake(self) -> None:
        """Call it after changing something that a stage waits for, such as `samples_read`."""
        self._wakes.put(None)

    def health(self) -> Health:
        """Reports whether the engine works, and how full it is."""
        since, stopped = self._busy_since, self._stopped
        busy = 0.0 if since is None else time.perf_counter() - since
        return Health(str(stopped) if stopped else None, busy, len(self._running), len(self._waiting))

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
            raise _own_copy(self._stopped)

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
        try:
            idle = False
            while not self._stopped:
                while idle or not self._wakes.empty():
                    self._wakes.get()
                    idle = False
                self._busy_since = time.perf_counter()
                self._admit()
                idle = not self._step()
                self._busy_since = None
        except BaseException as error:
            self._stop(EngineError(f"The engine failed ({error!r}). Load the model again."))
        for request in [*self._running, *self._waiting]:
            self._end(request, self._stopped)
        self._slots.free.clear()
        self._host.close()
        self.model.close()

    def _admit(self) -> None:
        """Starts waiting requests in order. One that waits for room to speak lets others pass."""
        for request in [each for each in (*self._running, *self._waiting) if each.aborted]:
            self._end(request)
        for request in list(self._waiting):
            if self._has_room_for(request):
                self._running.append(request)
                self._waiting.remove(request)
                request.lap("queue")
                request.timings |= {stage.name: 0.0 for stage in request.stages}
                if request.row_ids is not None:
                    request.slot = self._slots.take(request.row_ids)
                    request.cached_rows = request.slot.rows
                request.sink(ADMITTED)

    def _has_room_for(self, request: Request) -> bool:
        if request.row_ids is not None and not self._slots.free:
            return False
        if not request.speaks or self.max_voices is None:
            return True
        return sum(each.speaks and not each.waits_for_reader for each in self._running) < self.max_voices

    def _step(self) -> bool:
        """Resumes the stages whose wait is over, and runs one batch. Returns whether anything happened."""
        progressed = False
        for request in list(self._running):
            for stage in list(request.stages):  # in order, so that each sees what the one before has made
                while isinstance(stage.waits_for, Until) and stage.waits_for.condition():
                    self._resume(request, stage, None)
                    progressed = True
        for executor in (self._host, self._device):
            progressed |= self._deliver(executor)
            if executor.has_room and (ready := self._ready_calls(on_host=executor is self._host)):
                batch = pick(ready, time.perf_counter(), executor.turn)
                for each in batch:
                    each.owner[1].waits_for = None
                executor.start(batch)
                progressed |= self._deliver(executor)
        return progressed

    def _ready_calls(self, on_host: bool) -> list[ReadyCall]:
        return [
            ReadyCall(stage.waits_for, stage.since, request.listener, depth, (request, stage))
            for request in self._running
            for depth, stage in enumerate(request.stages)
            if isinstance(stage.waits_for, Call) and stage.waits_for.runner.on_host == on_host
        ]

    def _deliver(self, executor: Executor) -> bool:
        outcomes = list(executor.finished())
        for outcome in outcomes:
            for row, (request, stage) in enumerate(each.owner for each in outcome.batch):
                if stage not in request.stages:
                    continue  # its request has ended meanwhile
                if isinstance(outcome.results, Exception):
                    self._end(request, outcome.results)
                else:
                    request.timings[stage.name] += outcome.seconds
                    self._resume(request, stage, outcome.results[row])
        return bool(outcomes)

    def _resume(self, request: Request, stage: Stage, result: Any) -> None:
        began, stage.waits_for = time.perf_counter(), None
        try:
            stage.waits_for = stage.steps.send(result)
        except StopIteration:
            request.stages.remove(stage)
        except Exception as error:
            return self._end(request, error)
        stage.since = time.perf_counter()
        request.timings[stage.name] += stage.since - began
        if not request.stages:
            self._end(request)
        elif not any(each.needs_slot for each in request.stages):
            self._free_slot(request)

    def _free_slot(self, request: Request) -> None:
        request.slot_freed = True
        if request.slot is not None:
            self._slots.give_back(request.slot)
            request.slot = None

    def _end(self, request: Request, error: Exception | None = None) -> None:
        """Sends the last event. A client may keep the request, so it must not hold on to the runners."""
        self._free_slot(request)
        (self._running if request in self._running else self._waiting).remove(request)
        for stage in request.stages:
            stage.steps.close()
            stage.waits_for = None
        result, request.result, request.stages = request.result, None, []
        if isinstance(error, EngineError) and error.code in FATAL_CODES:
            self._stop(error)
        if result and not request.aborted:
            request.sink(result() if error is None else _own_copy(error))


def _own_copy(error: Exception) -> OmniError:
    """One failure can end several requests, and each is raised in a thread of its own."""
    ours = isinstance(error, OmniError)
    failure: Any = copy.copy(error) if ours else EngineError(f"The request failed: {error!r}")
    failure.__cause__ = error.__cause__ if ours else error
    return failure
