"""How long each kind of work has lately taken."""

from collections import defaultdict, deque
from collections.abc import Hashable
from functools import partial

REMEMBERED_CALLS = 16


class _Rate:
    def __init__(self) -> None:
        self._seconds, self._units = (deque[float](maxlen=REMEMBERED_CALLS) for _ in range(2))
        self.seconds = 0.0  # for a unit

    def note(self, seconds: float, units: float) -> None:
        self._seconds.append(seconds)
        self._units.append(units)
        self.seconds = sum(self._seconds) / max(1, sum(self._units))


class Timings:
    """The time for a unit of work, by its kind and by a size, such as the requests in a batch."""

    def __init__(self) -> None:
        self._rates = defaultdict[Hashable, defaultdict[int, _Rate]](partial(defaultdict, _Rate))

    def note(self, kind: Hashable, size: int, units: float, seconds: float) -> None:
        """Adds a measurement."""
        self._rates[kind][size].note(seconds, units)

    def nearest(self, kind: Hashable, size: int) -> tuple[int, float]:
        """The nearest size that has been measured, and a unit's seconds there. With none, they are 0."""
        if not (rates := self._rates.get(kind)):
            return size, 0.0
        if size not in rates:
            size = min(rates, key=lambda each: abs(each - size - 0.1))
        return size, rates[size].seconds
