"""Plays one request's calls through the scheduler's rule and the vocoder's thread, on a pretend clock."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from qwen25_omni_neuron.diagnostics.lower.projection.host import VOCODER_LAG_FRAMES
from qwen25_omni_neuron.diagnostics.lower.projection.workload import FRAMES_A_SECOND, Call, Piece
from qwen25_omni_neuron.engine.scheduler import TURNS_IN_A_ROUND, URGENT_SECONDS
from qwen25_omni_neuron.engine.stages.waveform import FRAMES_IN_A_TURN, PREVIEWED_FRAMES


@dataclass
class Timeline:
    """All in seconds. The listener plays each chunk as soon as it can, with no buffer."""

    busy: dict[str, float]  # each stage's own time
    before_audio: dict[str, float] = field(default_factory=dict)  # the part of it that the first audio awaits
    chunks: list[tuple[float, float]] = field(default_factory=list)  # when it arrives, and its length

    @property
    def first_audio(self) -> float:
        return self.chunks[0][0]

    @property
    def end(self) -> float:
        return self.chunks[-1][0]

    @property
    def silence(self) -> float:
        """The gaps after the first audio. A player that waits this much longer has none."""
        played, worst = 0.0, 0.0
        for arrival, length in self.chunks:
            worst = max(worst, arrival - self.first_audio - played)
            played += length
        return worst

    def seconds_ahead(self, now: float) -> float:
        plays_until = 0.0
        for arrival, length in self.chunks:
            if arrival <= now:
                plays_until = max(plays_until, arrival) + length
        return plays_until - now


def play(calls: Mapping[str, list[Call]], vocoder_seconds_a_frame: float) -> Timeline:
    timeline = Timeline(dict.fromkeys([*calls, "vocoder"], 0.0))
    vocoder = _VocoderThread(timeline, vocoder_seconds_a_frame)
    made, last_turn, now = dict.fromkeys(calls, 0), dict.fromkeys(calls, 0), 0.0
    for turn in range(1, sum(map(len, calls.values())) + 1):
        ready = [
            stage
            for stage, supplied in zip(calls, [0, *made.values()], strict=False)
            if made[stage] < len(calls[stage]) and calls[stage][made[stage]].needs <= supplied
        ]
        has_spoken = timeline.chunks and timeline.first_audio <= now
        urgent = (turn % TURNS_IN_A_ROUND or not has_spoken) and timeline.seconds_ahead(now) < URGENT_SECONDS
        stage = ready[-1] if urgent else min(ready, key=last_turn.__getitem__)
        call = calls[stage][made[stage]]
        made[stage], last_turn[stage], now = made[stage] + 1, turn, now + call.seconds
        timeline.busy[stage] += call.seconds
        if call.completes:
            vocoder.take(call.completes, now)
    return timeline


class _VocoderThread:
    """Follows `WaveformStage`. A call costs the frames whose samples it returns."""

    def __init__(self, timeline: Timeline, seconds_a_frame: float) -> None:
        self._timeline, self._seconds_a_frame = timeline, seconds_a_frame
        self._clock = 0.0
        self._pushed = self._settled = self._sent = 0

    def take(self, piece: Piece, now: float) -> None:
        self._clock = max(self._clock, now)
        while self._pushed < piece.frames:
            self._pushed = min(self._pushed + FRAMES_IN_A_TURN, piece.frames)
            settled = max(0, self._pushed - VOCODER_LAG_FRAMES)
            self._vocode(settled, sending=settled)
            self._settled = settled
        if piece.codes_wanted is None or piece.frames <= PREVIEWED_FRAMES:
            self._vocode(piece.frames + piece.provisional_frames, sending=piece.frames)

    def _vocode(self, end: int, sending: int) -> None:
        timeline, seconds = self._timeline, (end - self._settled) * self._seconds_a_frame
        self._clock += seconds
        timeline.busy["vocoder"] += seconds
        if sending > self._sent:
            timeline.before_audio = timeline.before_audio or dict(timeline.busy)
            timeline.chunks.append((self._clock, (sending - self._sent) / FRAMES_A_SECOND))
            self._sent = sending
