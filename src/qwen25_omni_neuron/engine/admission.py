"""Decides whether one more voice can start, from the speed that the engine has shown so far."""

import math
from collections.abc import Sequence

from qwen25_omni_neuron.engine.scheduler import Listener

MEMORY_SECONDS = 10.0  # of work, after which a measurement has faded to a third
# A voice needs a second of sound each second. A new one needs this many: its first chunks cost the most,
# and each is larger than the last. The extra need ends once it has SAFE_LEAD_SECONDS of sound in hand.
NEW_VOICE_DEMAND, SAFE_LEAD_SECONDS = 3.0, 3.0


class Capacity:
    """Measures the sound that listeners get for each second that the device and the host work for them."""

    def __init__(self) -> None:
        self._sound, self._worked = 0.0, [0.0, 0.0]
        self._since, self._busy = 0.0, [False, False]

    @property
    def voices(self) -> float:
        """How many voices the busier of the two can keep up with. It is zero until one has been heard."""
        return self._sound / max(self._worked) if any(self._worked) else 0.0

    def note_work(self, now: float, busy: list[bool]) -> None:
        """Says whether the device and the host each work for a listener, from `now` until the next note."""
        if any(self._busy):
            elapsed = now - self._since
            kept = math.exp(-elapsed / MEMORY_SECONDS)
            self._sound *= kept
            self._worked = [
                kept * old + elapsed * was for old, was in zip(self._worked, self._busy, strict=True)
            ]
        self._since, self._busy = now, busy

    def note_sound(self, seconds: float) -> None:
        """Counts sound that has reached a listener."""
        self._sound += seconds


def has_room_for_a_voice(listeners: Sequence[Listener], capacity: float, now: float) -> bool:
    """Whether `capacity` covers these listeners and a new one. A lone voice always starts."""

    def demand(lead: float) -> float:
        return 1 + (NEW_VOICE_DEMAND - 1) * max(0.0, 1 - lead / SAFE_LEAD_SECONDS)

    return not listeners or demand(0) + sum(demand(each.lead(now)) for each in listeners) <= capacity
