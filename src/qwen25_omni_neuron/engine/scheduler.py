"""The one thread that owns the device. It touches no tensor: it only decides whose step is next."""

import threading
import time
from collections import deque
from typing import Any

from qwen25_omni_neuron.engine.channels import Decode, Job, Task, Until
from qwen25_omni_neuron.engine.prefix_cache import Slots
from qwen25_omni_neuron.errors import EngineError

URGENT_SECONDS = 3.0
TURNS_IN_A_ROUND = 4  # urgent speech takes all but one, so a machine that cannot keep up starves nobody


class Scheduler:
    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._waiting: deque[Job] = deque()
        self._running: dict[Job, list[Task]] = {}
        self._turn = 0
        self._busy_since: float | None = None
        self._changed = threading.Event()
        self._admission = threading.Lock()
        self._closed: EngineError | None = None
        self._thread = threading.Thread(target=self._loop, name="qwen25-omni-scheduler", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._admission:
            self.check_open()
            self._waiting.append(job)
        self.wake()

    def check_open(self) -> None:
        if self._closed:
            raise EngineError(str(self._closed), code=self._closed.code)

    def problem(self, hang_seconds: float) -> str | None:
        """Why no request can run, if that is so."""
        since = self._busy_since
        if since is not None and time.monotonic() - since > hang_seconds:
            return f"one step has taken more than {hang_seconds:g} s."
        return str(self._closed) if self._closed else None

    def wake(self) -> None:
        """Call after changing, from another thread, anything that a task waits for."""
        self._changed.set()

    def close(self) -> None:
        self._stop(EngineError("This Omni is closed. Load the model again.", code="closed"))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _stop(self, reason: EngineError) -> None:
        with self._admission:
            self._closed = self._closed or reason
        self.wake()

    def _loop(self) -> None:
        try:
            while True:
                self._changed.clear()
                if self._closed:
                    break
                self._busy_since = time.monotonic()
                self._admit()
                if not self._step():
                    self._busy_since = None
                    self._changed.wait()
        except BaseException as error:
            self._stop(EngineError(f"The scheduler failed ({error!r}). Load the model again."))
        for job in [*self._running, *self._waiting]:
            job.end(self._closed)
        self._running.clear()
        self._waiting.clear()

    def _admit(self) -> None:
        for job in [job for job in self._running if job.cancelled]:
            self._end(job, None)
        with self._admission:
            self._waiting = deque(job for job in self._waiting if not job.cancelled)
        while self._waiting and self._slots.has_free():
            job = self._waiting[0]
            self._running[job] = job.start(self._slots)
            self._waiting.popleft()

    def _step(self) -> bool:
        """Advances one task, with all that can share its batch."""
        ready = [(job, task) for job, tasks in self._running.items() for task in tasks if task.ready]
        if not ready:
            return False
        ready.sort(key=_seniority)
        if not isinstance(ready[0][1].waits_for, Until):
            self._turn += 1
            alone = len(self._running) == 1 and not ready[0][0].has_spoken  # then fairness only delays it
            if self._turn % TURNS_IN_A_ROUND or alone:
                self._put_urgent_speech_first(ready)
        first = ready[0][1].waits_for
        started = time.perf_counter()
        if isinstance(first, Decode):
            chosen = self._decode(first, ready)
        else:
            chosen = ready[:1]
            self._resume(*ready[0], None)
        seconds = time.perf_counter() - started
        for job, task in chosen:
            task.seconds += seconds
            if not isinstance(first, Until):
                task.last_turn = self._turn
            if self._running.get(job) == []:
                self._end(job, None)
        return True

    def _put_urgent_speech_first(self, ready: list[tuple[Job, Task]]) -> None:
        """Of the job nearest to silence, the stage nearest to the listener."""
        job = min((job for job, _ in ready), key=lambda job: job.seconds_until_silence())
        if job.seconds_until_silence() < URGENT_SECONDS:
            entry = next((job, task) for task in reversed(self._running[job]) if (job, task) in ready)
            ready.insert(0, ready.pop(ready.index(entry)))

    def _decode(self, first: Decode, ready: list[tuple[Job, Task]]) -> list[tuple[Job, Task]]:
        rows = [
            (job, task, task.waits_for.run)
            for job, task in ready
            if isinstance(task.waits_for, Decode) and task.waits_for.batcher is first.batcher
        ][: first.batcher.max_batch]
        try:
            outputs = first.batcher.run([run for _, _, run in rows])
        except Exception as error:
            for job, _, _ in rows:
                self._end(job, error)
            return []
        for (job, task, _), output in zip(rows, outputs, strict=True):
            self._resume(job, task, output)
        return [(job, task) for job, task, _ in rows]

    def _resume(self, job: Job, task: Task, output: Any) -> None:
        try:
            task.waits_for = task.steps.send(output)
        except StopIteration:
            tasks = self._running[job]
            tasks.remove(task)
            if not any(other.needs_slot for other in tasks):
                job.leave_slot(self._slots)
        except Exception as error:
            self._end(job, error)

    def _end(self, job: Job, error: BaseException | None) -> None:
        for task in self._running.pop(job):
            task.steps.close()
        job.leave_slot(self._slots)
        if isinstance(error, EngineError) and error.code in ("rank_died", "device_error"):
            self._stop(error)
        job.end(error)


def _seniority(entry: tuple[Job, Task]) -> tuple[bool, int]:
    # A task whose wait is over costs no device time, and may join the batch that is about to run.
    task = entry[1]
    return not isinstance(task.waits_for, Until), task.last_turn
