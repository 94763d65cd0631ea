"""Submits the batches that the scheduler picks to the device, and collects them once they have ended."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, Protocol, cast

from qwen25_omni_neuron.backends.protocol import Outputs
from qwen25_omni_neuron.components.graph_runner import GraphRunner
from qwen25_omni_neuron.engine.scheduler import ReadyCall


@dataclass(frozen=True)
class Outcome:
    """What became of one batch."""

    batch: list[ReadyCall]
    results: list[Any] | Exception
    seconds: float


class Device(Protocol):
    """Runs batches in the order in which they were submitted."""

    @property
    def running(self) -> list[list[ReadyCall]]:
        """The batches that have been submitted, and that `finished` has not yet returned."""

    def submit(self, batch: list[ReadyCall]) -> None:
        """Queues a batch, and returns without waiting for it."""

    def finished(self) -> list[Outcome]:
        """Returns each batch that has ended, once."""

    def close(self) -> None:
        """Waits for the running batches, and drops their results."""


@dataclass
class _Submitted:
    batch: list[ReadyCall]
    outputs: Future[Outputs]
    results: Callable[[], list[Any]]
    began: float
    ended: list[float]  # empty until then. The future's callback fills it, and so does not hold the batch.


class Executor(Device):
    """Runs batches on the device. It packs and unpacks on the caller's thread, while another batch runs."""

    def __init__(self, on_done: Callable[[], None]) -> None:
        self.seconds = defaultdict[str, float](float)  # in each component's calls
        self.busy_since: float | None = None  # when the device began the batch that it is running
        self._on_done, self._last_end = on_done, 0.0
        self._submitted = deque[_Submitted]()

    @property
    def running(self) -> list[list[ReadyCall]]:
        return [each.batch for each in self._submitted]

    def submit(self, batch: list[ReadyCall]) -> None:
        runner = cast(GraphRunner, batch[0].call.runner)
        try:
            outputs, results = runner.submit([each.call.item for each in batch])
        except Exception as error:
            (outputs := Future()).set_exception(error)
            results = cast(Any, outputs.result)
        ended: list[float] = []
        self._submitted.append(submitted := _Submitted(batch, outputs, results, time.perf_counter(), ended))
        self.busy_since = self.busy_since or submitted.began

        def note_end(_: object) -> None:
            ended.append(time.perf_counter())
            self._on_done()

        outputs.add_done_callback(note_end)

    def finished(self) -> list[Outcome]:
        outcomes = []
        while self._submitted and self._submitted[0].ended:
            submitted = self._submitted.popleft()
            (ended,) = submitted.ended
            # Its own time, without its wait behind the batch before.
            seconds = max(0.0, ended - max(submitted.began, self._last_end))
            self._last_end = max(ended, self._last_end)
            self.busy_since = self._last_end if self._submitted else None
            self.seconds[submitted.batch[0].call.runner.component] += seconds
            outcomes.append(Outcome(submitted.batch, _results(submitted), seconds))
        return outcomes

    def close(self) -> None:
        wait([each.outputs for each in self._submitted])
        self._submitted.clear()
        self.busy_since = None


def _results(submitted: _Submitted) -> list[Any] | Exception:
    try:
        return submitted.results()
    except Exception as error:
        return error
