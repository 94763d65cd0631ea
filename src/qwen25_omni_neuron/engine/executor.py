"""Runs the batches that the scheduler picks."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from qwen25_omni_neuron.engine.scheduler import ReadyCall


@dataclass(frozen=True)
class Outcome:
    """What became of one batch."""

    batch: list[ReadyCall]
    results: list[Any] | Exception
    seconds: float


class Executor:
    """Runs batches on `workers` threads, or with none, at once on the caller's thread."""

    def __init__(self, workers: int = 0, on_done: Callable[[], None] = lambda: None) -> None:
        self.turn = 1  # the number of the next batch
        self._workers, self._on_done = workers, on_done
        self._pool = ThreadPoolExecutor(workers, "qwen25-omni-host") if workers else None
        self._started: list[Future[Outcome]] = []

    @property
    def has_room(self) -> bool:
        """Whether a batch would start now. One that queued here would escape the scheduler's order."""
        return len(self._started) < max(1, self._workers)

    def start(self, batch: list[ReadyCall]) -> None:
        """Runs the batch, or hands it to a worker."""
        self.turn += 1
        if self._pool:
            future = self._pool.submit(_run, batch)
            future.add_done_callback(lambda _: self._on_done())
        else:
            future = Future()
            future.set_result(_run(batch))
        self._started.append(future)

    def finished(self) -> Iterator[Outcome]:
        """Yields each batch that has ended, once."""
        for future in [each for each in self._started if each.done()]:
            self._started.remove(future)
            yield future.result()

    def close(self) -> None:
        """Waits for the workers, and drops their results."""
        if self._pool:
            self._pool.shutdown()
        self._started.clear()


def _run(batch: list[ReadyCall]) -> Outcome:
    began = time.perf_counter()
    try:
        results = batch[0].call.runner.run([each.call.item for each in batch])
    except Exception as error:
        return Outcome(batch, error, 0)
    return Outcome(batch, results, time.perf_counter() - began)
