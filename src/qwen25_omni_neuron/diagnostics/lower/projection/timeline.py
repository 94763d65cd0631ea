"""Plays one request's calls through the engine's scheduler and a vocoder thread, on a simulated clock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from qwen25_omni_neuron.components.calls import Call, Runner
from qwen25_omni_neuron.diagnostics.lower.projection.costs import VOCODER_LAG_FRAMES
from qwen25_omni_neuron.diagnostics.lower.projection.workload import FRAMES_A_SECOND, Piece, PlannedCall
from qwen25_omni_neuron.engine.scheduler import Listener, ReadyCall, pick
from qwen25_omni_neuron.engine.stages.token2wav import FRAMES_IN_A_CALL


@dataclass
class Timeline:
    """When a reply's audio arrives, in seconds. The listener plays each chunk at once, with no buffer."""

    busy: dict[str, float]  # each stage's own time
    before_audio: dict[str, float] = field(default_factory=dict)  # the part of it that the first audio awaits
    chunks: list[tuple[float, float]] = field(default_factory=list)  # when it arrives, and its length

    @property
    def first_audio(self) -> float:
        """When the first chunk arrives."""
        return self.chunks[0][0]

    @property
    def end(self) -> float:
        """When the last chunk arrives."""
        return self.chunks[-1][0]

    @property
    def silence(self) -> float:
        """The sum of the gaps in playback. A player that buffers for this long has none."""
        played, worst = 0.0, 0.0
        for arrival, length in self.chunks:
            worst = max(worst, arrival - self.first_audio - played)
            played += length
        return worst


class _Device(Runner):
    """Stands in for every runner, and only tells the time. One request's calls never share a batch."""

    def run(self, items: Sequence[PlannedCall]) -> list[float]:
        return [item.seconds for item in items]


def play(calls: Mapping[str, list[PlannedCall]], vocoder_seconds_a_frame: float) -> Timeline:
    """Runs the stages' calls in the order that the engine's scheduler picks."""
    timeline = Timeline(dict.fromkeys([*calls, "vocoder"], 0.0))
    vocoder, device = _VocoderThread(timeline, vocoder_seconds_a_frame), _Device()
    made, since, now = dict.fromkeys(calls, 0), dict[str, float](), 0.0
    for turn in range(1, sum(map(len, calls.values())) + 1):
        listener = Listener(arrived=0)
        for arrival, length in timeline.chunks:
            if arrival <= now:
                listener.receive(length, arrival)
        ready = [
            ReadyCall(
                Call(device, calls[stage][made[stage]]), since.setdefault(stage, now), listener, depth, stage
            )
            for depth, (stage, supplied) in enumerate(zip(calls, [0, *made.values()], strict=False))
            if made[stage] < len(calls[stage]) and calls[stage][made[stage]].needs <= supplied
        ]
        (chosen,) = pick(ready, now, turn)
        stage, call = chosen.owner, chosen.call.item
        (seconds,) = device.run([call])
        made[stage], now = made[stage] + 1, now + seconds
        del since[stage]
        timeline.busy[stage] += seconds
        if call.completes:
            vocoder.take(call.completes, now)
    return timeline


class _VocoderThread:
    """Follows `make_waveform`. A call costs the frames whose samples it returns."""

    def __init__(self, timeline: Timeline, seconds_a_frame: float) -> None:
        self._timeline, self._seconds_a_frame = timeline, seconds_a_frame
        self._clock = 0.0
        self._pushed = self._settled = self._sent = 0

    def take(self, piece: Piece, now: float) -> None:
        self._clock = max(self._clock, now)
        while self._pushed < piece.frames:
            self._pushed = min(self._pushed + FRAMES_IN_A_CALL, piece.frames)
            settled = max(0, self._pushed - VOCODER_LAG_FRAMES)
            self._vocode(settled, sending=settled)
            self._settled = settled
        if piece.codes_wanted is None or piece.frames <= 72:
            self._vocode(piece.frames + piece.provisional_frames, sending=piece.frames)

    def _vocode(self, end: int, sending: int) -> None:
        timeline, seconds = self._timeline, (end - self._settled) * self._seconds_a_frame
        self._clock += seconds
        timeline.busy["vocoder"] += seconds
        if sending > self._sent:
            timeline.before_audio = timeline.before_audio or dict(timeline.busy)
            timeline.chunks.append((self._clock, (sending - self._sent) / FRAMES_A_SECOND))
            self._sent = sending
