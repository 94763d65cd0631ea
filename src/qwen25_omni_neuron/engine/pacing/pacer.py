"""Decides when a new voice may begin its work, and when its sound may be sent."""

import math
from collections.abc import Sequence

from qwen25_omni_neuron.components.calls import Call
from qwen25_omni_neuron.engine.pacing.forecast import Forecast
from qwen25_omni_neuron.engine.pacing.listener import Listener
from qwen25_omni_neuron.engine.scheduler import RESERVE_SECONDS

# More voices may work than can play, since they fill each other's batches. At 2, a machine that cannot keep
# up with one voice takes them one at a time.
MOST_LOAD = 2
# A voice gathers this much more for each that waits behind it. Tight deadlines would force small batches.
GATHER_SECONDS = 0.25


class Pacer:
    """Times every call, and from those times decides when a voice is admitted and how long it buffers."""

    def __init__(self) -> None:
        self.forecast = Forecast()
        self._last_ends = {True: -math.inf, False: -math.inf}  # on the host, and on the device
        self._has_timed_speech = False  # whether any speech has been timed as far as the vocoder

    def note(self, calls: Sequence[Call], since: float, now: float, frames: int | None) -> None:
        """Records the time of a batch that became ready at `since`. A vocoder's batch gives its `frames`.

        Its time runs from the end of the batch before, and so includes the engine's own.
        """
        runner, timings = calls[0].runner, self.forecast.timings
        seconds, self._last_ends[runner.on_host] = now - max(since, self._last_ends[runner.on_host]), now
        kind, size, units = runner.work([each.item for each in calls])
        timings.note((runner.component, kind), size, units, seconds)
        if frames is not None:
            self._has_timed_speech = True
            timings.note(("vocoder", "host" if runner.on_host else "device"), 1, frames, seconds)

    def seconds(self, calls: Sequence[Call]) -> float:
        """How long a batch is expected to take."""
        kind, size, units = calls[0].runner.work([each.item for each in calls])
        return units * self.forecast.timings.nearest((calls[0].runner.component, kind), size)[1]

    def has_room(self, listener: Listener, others: Sequence[Listener]) -> bool:
        """Whether the machine could keep up with one more voice. A lone one always has room."""
        if not others or not self._has_timed_speech:
            return not others
        return self.forecast.load([listener, *others]) <= MOST_LOAD

    def spare(self, listeners: Sequence[Listener], now: float) -> float:
        """How long other work can take now, before a listener who is playing runs dry."""
        return self.forecast.slack(_playing(listeners, now), listeners, now)

    def hold(self, listener: Listener, everyone: Sequence[Listener], now: float, is_alone: bool) -> float:
        """The least time to keep `listener`'s sound back, so that no stream will run dry."""
        if listener.is_playing(now):
            return 0
        playing = _playing(everyone, now)
        early = GATHER_SECONDS * sum(each is not listener and each not in playing for each in everyone)
        slack = self.forecast.slack(playing | {listener: now - listener.sent - early}, everyone, now)
        if is_alone or slack >= RESERVE_SECONDS:
            return max(0, -slack)
        # If the others have less slack than the reserve anyway, it is enough not to reduce their slack.
        return max(0, min(RESERVE_SECONDS, self.forecast.slack(playing, everyone, now)) - slack)


def _playing(listeners: Sequence[Listener], now: float) -> dict[Listener, float]:
    return {each: each.origin for each in listeners if each.is_playing(now)}
