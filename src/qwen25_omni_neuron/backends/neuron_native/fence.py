"""Keeps a rank from starting one program while another rank is still in the last."""

from collections.abc import Callable


class Fence:
    """Makes all ranks finish one program with collectives before any starts a different one.

    Programs share the runtime's buffers for collectives, so an early start would corrupt the slower rank.
    The runtime's own barrier does not cover queued launches. Repeating one program is safe.
    """

    def __init__(self, synchronize: Callable[[], object], meet: Callable[[], object]) -> None:
        """`synchronize` waits for this rank's core, and `meet` for all the ranks to call it."""
        self._synchronize, self._meet = synchronize, meet
        self._last: object = None

    def __call__(self, program: object) -> None:
        """Comes before each launch of a program that holds collectives."""
        if program is not self._last:
            self._synchronize()
            self._meet()
            self._last = program
