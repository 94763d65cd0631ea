"""Works out from measured call times whether some listeners' sound can all be made before it is due."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from qwen25_omni_neuron.components.buckets import CODES_PER_CALL
from qwen25_omni_neuron.engine.pacing.listener import Listener
from qwen25_omni_neuron.engine.pacing.timings import Timings

# How far ahead a listener must be safe. So a machine that is slower than real time plays this long at once.
HORIZON_SECONDS = 15.0
# Among several voices, batches are fuller or emptier than was measured, and calls wait for each other.
CROWD_MARGIN = 1.15
TILE_OVERHEAD = 2  # a DiT tile of a size that has not been measured is taken to cost its blocks and this many


class _Need(NamedTuple):
    """What must be done by a time. The decoders' counts are from now, and the rest is for one chunk."""

    due: float
    tokens: int
    single_codes: int  # each takes a call, since it goes with a token
    later_codes: int
    dit_seconds: float
    frames: float


class Forecast:
    """Predicts when each chunk will be ready, if work is done as it is due and only decoder calls batch."""

    def __init__(self) -> None:
        self.timings = Timings()

    def slack(self, origins: Mapping[Listener, float], everyone: Sequence[Listener], now: float) -> float:
        """How long all work could stop with no listener running dry, if each plays from its origin.

        It is negative if one will run dry anyway. The calls of `everyone` share their batches.
        """
        needs = [each for pair in origins.items() for each in self._needs(*pair, now + HORIZON_SECONDS)]
        ends = self._ends(sorted(needs), everyone)
        return min((due - now - seconds for due, seconds in ends), default=math.inf)

    def load(self, listeners: Sequence[Listener]) -> float:
        """The seconds of work for each second of these listeners' next sound. Above 1, they fall behind."""
        needs = [need for each in listeners for need in self._needs(each, -each.made, HORIZON_SECONDS)]
        return (
            max((seconds for _, seconds in self._ends(sorted(needs), listeners)), default=0) / HORIZON_SECONDS
        )

    def _needs(self, listener: Listener, origin: float, horizon: float) -> Iterator[_Need]:
        progress = listener.progress
        text_end = progress.expected_text_end
        for number, chunk in listener.chunks():
            start = max(chunk.start, listener.made)
            if origin + start > horizon:
                return
            codes = progress.codes if progress.codes_ended else max(progress.codes, chunk.codes)
            # A call of several codes begins on a multiple of their number.
            with_text = max(progress.codes, min(codes, math.ceil(text_end / CODES_PER_CALL) * CODES_PER_CALL))
            blocks, evaluation = self.timings.nearest(("dit", "tile"), chunk.blocks)
            evaluation *= (chunk.blocks + TILE_OVERHEAD) / (blocks + TILE_OVERHEAD)
            left = (chunk.end - start) / (chunk.end - chunk.start) if start > chunk.start else 1
            yield _Need(
                origin + start,
                tokens=max(0, min(codes, text_end) - progress.text_end),
                single_codes=with_text - progress.codes,
                later_codes=codes - with_text,
                dit_seconds=chunk.evaluations * evaluation * (number >= progress.solved),
                frames=chunk.frames * max(0, left),
            )

    def _ends(self, needs: list[_Need], listeners: Sequence[Listener]) -> Iterator[tuple[float, float]]:
        """Yields when each need is due, and the seconds from now until it is met."""
        writing = sum(not each.progress.text_ended for each in listeners)
        talking = sum(not each.progress.codes_ended for each in listeners)
        token, single = self._unit("thinker", "step", writing), self._unit("talker", "step", writing)
        later = self._unit("talker", "steps", talking) or self._unit("talker", "step", talking)
        on_host, on_device = self._unit("vocoder", "host", 1), self._unit("vocoder", "device", 1)
        margin = CROWD_MARGIN if len(listeners) > 1 else 1
        tokens = singles = 0
        laters = [0, 0]  # a voice cannot join the others' calls until it has made its single codes
        unshared = host = 0.0
        for need in needs:
            tokens, singles = max(tokens, need.tokens), max(singles, need.single_codes)
            laters[need.single_codes > 0] = max(laters[need.single_codes > 0], need.later_codes)
            unshared += need.dit_seconds + need.frames * on_device
            device = tokens * token + singles * single + sum(laters) * later + unshared
            # A chunk that needs only the vocoder does not wait for the device.
            host = max(host, device if need.dit_seconds else 0) + need.frames * on_host
            yield need.due, margin * max(host, device)

    def _unit(self, component: str, kind: str, size: int) -> float:
        return self.timings.nearest((component, kind), size)[1]
