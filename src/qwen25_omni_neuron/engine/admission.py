"""Decides when a new voice may begin its work, and when it may begin to play.

Both follow from the speed that the engine has shown so far, so nobody has to guess a limit.
"""

import math
from collections.abc import Sequence

from qwen25_omni_neuron.engine.scheduler import Listener

MEMORY_SECONDS = 10.0  # of work, after which a measurement has faded to a third
# More voices fill the batches, which raises the capacity. So more may work than it covers, but not play.
OVERBOOKING = 2
# A new voice gathers this much sound for each other voice that has less than SAFE_LEAD_SECONDS in hand.
BUFFER_SECONDS, MOST_BUFFER_SECONDS, SAFE_LEAD_SECONDS = 0.5, 2.0, 4.0
# With less than that in hand, a voice counts twice, because each of its chunks is twice as long as the last.
# The first few are spared: a capacity that was measured on so few understates what batches can do.
UNCHARGED_VOICES = 2


class Capacity:
    """Measures the sound made for listeners in each second that their calls wait or run."""

    def __init__(self) -> None:
        self._sound, self._worked = 0.0, [0.0, 0.0]
        self._since, self._busy = 0.0, [False, False]

    @property
    def voices(self) -> float:
        """How many voices the device and the host can both keep up with. It is zero before any sound."""
        return self._sound / max(self._worked) if any(self._worked) else 0.0

    def note_work(self, now: float, busy: list[bool]) -> None:
        """Says whether the device and the host each have a listener's call, until the next note."""
        if any(self._busy):
            elapsed = now - self._since
            kept = math.exp(-elapsed / MEMORY_SECONDS)
            self._sound *= kept
            self._worked = [
                kept * old + elapsed * was for old, was in zip(self._worked, self._busy, strict=True)
            ]
        self._since, self._busy = now, busy

    def note_sound(self, seconds: float) -> None:
        """Counts sound that has been made for a listener."""
        self._sound += seconds


def may_work(others: Sequence[Listener], capacity: float) -> bool:
    """Whether a new voice may be admitted beside these. A lone one always may."""
    return not others or len(others) + 1 <= OVERBOOKING * capacity


def may_play(gathered: float, others: Sequence[Listener], capacity: float, now: float) -> bool:
    """Whether a voice may begin to play, with so many seconds of sound. A lone one always may."""
    leads = [gathered, *(each.lead(now) for each in others if each.is_playing)]
    demand = len(leads) + max(0, sum(lead < SAFE_LEAD_SECONDS for lead in leads) - UNCHARGED_VOICES)
    rivals = sum(each.lead(now) < SAFE_LEAD_SECONDS for each in others)
    has_room = len(leads) == 1 or demand <= capacity
    return has_room and gathered >= min(BUFFER_SECONDS * rivals, MOST_BUFFER_SECONDS)
