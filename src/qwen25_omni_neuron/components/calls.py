"""Work that takes several graph calls, written so that the scheduler can interleave it."""

from collections.abc import Generator
from typing import Any, TypeVar

Result = TypeVar("Result")

# A generator that yields just before each graph call, and returns its result.
Steps = Generator[Any, Any, Result]


def complete(steps: Steps[Result]) -> Result:
    """Runs all the steps now, for a caller that has the device to itself."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value
