"""How work reaches a component: as calls to its runner, which the engine orders and batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

Result = TypeVar("Result")

# A generator that yields each `Call`, is sent that call's result, and returns its own.
Work = Generator[Any, Any, Result]


class Runner(ABC):
    """Does the work of a component, for one request or for several."""

    component = ""  # its name, given when a model loads it
    on_host = False  # whether its calls run beside the device, on another thread

    def fits(self, items: Sequence[Any]) -> bool:
        """Whether these items, which may be of different requests, can share one call."""
        return len(items) == 1

    def first_batch(self, items: Sequence[Any]) -> Sequence[int]:
        """Of items that fit one call, the indexes of those that are best run with the first."""
        return range(len(items))

    def work(self, items: Sequence[Any]) -> tuple[str, int, int]:
        """Describes a call for the engine's timings: its kind, its size, and its units of work."""
        return "call", len(items), 1

    @abstractmethod
    def run(self, items: Sequence[Any]) -> list[Any]:
        """Makes one call, waits for it, and returns a result for each item."""


@dataclass(frozen=True, eq=False)
class Call:
    """One item of work for a runner."""

    runner: Runner
    item: Any


@dataclass(frozen=True)
class Until:
    """What is yielded in place of a call, to pause until the condition holds."""

    condition: Callable[[], object]


def complete(steps: Work[Result]) -> Result:
    """Runs all the calls now, for a caller that has the device to itself."""
    result = None
    try:
        while True:
            call = steps.send(result)
            (result,) = call.runner.run([call.item])
    except StopIteration as end:
        return end.value
