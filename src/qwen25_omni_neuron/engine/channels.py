"""What the scheduler knows of a request: a few generators, and what each one waits for.

A task yields before every graph call. It yields nothing to ask for a turn on the device, `Decode` to ask
for a row in a batch, or `Until` to wait for another task.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from qwen25_omni_neuron.components.calls import Steps


class Batcher(Protocol):
    max_batch: int

    def run(self, runs: Sequence[Any]) -> list[Any]: ...


@dataclass(frozen=True)
class Decode:
    batcher: Batcher
    run: Any


@dataclass(frozen=True)
class Until:
    condition: Callable[[], object]


@dataclass(eq=False)
class Task:
    stage: str
    steps: Steps[None]
    needs_slot: bool
    waits_for: Decode | Until | None = None
    last_turn: int = -1
    seconds: float = 0.0

    @property
    def ready(self) -> bool:
        return not isinstance(self.waits_for, Until) or bool(self.waits_for.condition())


class Job(Protocol):
    cancelled: bool

    @property
    def has_spoken(self) -> bool: ...

    def start(self, slots: Any) -> list[Task]:
        """Takes a slot, and returns the job's tasks from first stage to last."""

    def seconds_until_silence(self) -> float:
        """How soon a listener runs out of this job's speech. Infinite where nobody listens."""

    def leave_slot(self, slots: Any) -> None: ...

    def end(self, error: BaseException | None) -> None: ...
