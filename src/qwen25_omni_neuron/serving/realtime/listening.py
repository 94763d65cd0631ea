"""The user's sound as it arrives, and where each of their turns begins and ends.

Times are milliseconds of sound since the session began, so nothing here depends on the clock.
"""

import asyncio
import math
from collections.abc import AsyncIterator
from enum import Enum, auto

from qwen25_omni_neuron.serving.realtime.audio_settings import FINISHED_SILENCE_MS, TurnDetection
from qwen25_omni_neuron.serving.realtime.formats import Format
from qwen25_omni_neuron.serving.realtime.voice_activity import WINDOW_MS, VoiceActivity
from qwen25_omni_neuron.serving.smart_turn import HEARD_SECONDS, SmartTurn

ONSET_MS = 2 * WINDOW_MS  # shorter sound is a click, not speech
# The silence at the end of a turn's clip. The clip is known from then on, so its reply can start.
TAIL_MS = 3 * WINDOW_MS
ASK_MS = 192  # of silence before Smart Turn is asked. Its answer is needed only at FINISHED_SILENCE_MS.
HYSTERESIS = 0.7  # speech goes on until its chance falls to this share of the threshold
WINDOWS_AT_ONCE = 32  # a long append takes turns with other sessions' sound


class TurnEvent(Enum):
    """What can happen to a turn."""

    STARTED = auto()
    PAUSED = auto()  # it may be over
    RESUMED = auto()
    ENDED = auto()
    TIMED_OUT = auto()  # the user has said nothing for `idle_timeout_ms`, and that is their turn


class InputBuffer:
    """The newest sound that has not been committed, in the client's own format."""

    def __init__(self, form: Format, most_ms: int, smart_turn: SmartTurn | None, start_ms: int = 0) -> None:
        self._smart_turn = smart_turn
        self._verdict: asyncio.Future[float] | None = None  # Smart Turn's result for the current pause
        self.format, self.start_ms, self._most_ms = form, start_ms, most_ms
        self._data, self._activity = bytearray(), VoiceActivity(form)
        self._taken_ms = start_ms  # where the last turn ended
        self._heard_ms = start_ms  # the detector has come this far
        self._speech_ms = 0  # in a row, before a turn starts
        self._silent_from: int | None = None
        self.turn_ms: int | None = None  # where the turn that was detected starts
        self.pause_ms: int | None = None  # and where its clip ends, unless the user goes on
        self.idle_from: float = start_ms  # since when it has been the user's turn to speak

    @property
    def end_ms(self) -> int:
        """Where the sound so far ends."""
        return self.start_ms + len(self._data) // self.format.bytes_a_ms

    def append(self, data: bytes) -> None:
        """Adds sound that the client will commit itself."""
        self._data += data
        self._drop_before(self.end_ms - self._most_ms)
        self._forget_turn()  # detection may have been turned off in the middle of one

    async def detect(self, data: bytes, detection: TurnDetection) -> AsyncIterator[TurnEvent]:
        """Adds sound, and yields what happens in it. Take a turn that has ended before going on."""
        self._data += data
        while windows := min((self.end_ms - self._heard_ms) // WINDOW_MS, WINDOWS_AT_ONCE):
            sound = self._between(self._heard_ms, self._heard_ms + windows * WINDOW_MS)
            for chance in await self._activity.chances(sound):
                self._heard_ms += WINDOW_MS
                if self.turn_ms is None:
                    change = self._between_turns(chance, detection)
                else:
                    change = await self._in_a_turn(chance, detection)
                if change:
                    yield change

    async def ends_in_speech(self) -> bool:
        """Whether the buffer's last second has speech. For sessions without turn detection."""
        if not (windows := min((self.end_ms - self.start_ms) // WINDOW_MS, WINDOWS_AT_ONCE)):
            return False
        sound = self._between(self.end_ms - windows * WINDOW_MS, self.end_ms)
        return max(await VoiceActivity(self.format).chances(sound)) >= TurnDetection().threshold

    def detected_clip(self) -> bytes:
        """The detected turn, up to its pause."""
        assert self.turn_ms is not None and self.pause_ms is not None
        return self._between(self.turn_ms, self.pause_ms)

    def turn_start(self, detection: TurnDetection | None) -> int:
        """Where the turn that is being spoken starts. Between detected turns, the earliest that one could."""
        if not detection:
            return self.whole_start_ms
        earliest = self._heard_ms - ONSET_MS - detection.prefix_padding_ms
        return max(self.start_ms, earliest) if self.turn_ms is None else self.turn_ms

    def clip_so_far(self, detection: TurnDetection | None) -> bytes:
        """The turn that is being spoken."""
        return self._between(self.turn_start(detection), self.end_ms)

    @property
    def whole_start_ms(self) -> int:
        """Where `whole_clip` starts."""
        return max(self.start_ms, self.end_ms - self._most_ms)

    @property
    def is_overflowing(self) -> bool:
        """Whether the start of `whole_clip` has been lost."""
        return self.whole_start_ms > self._taken_ms

    def whole_clip(self) -> tuple[bytes, int]:
        """Returns the sound since the last turn, up to a turn's limit, and the ms lost from its start."""
        start = self.whole_start_ms
        first = (start - self.start_ms) * self.format.bytes_a_ms
        return bytes(self._data[first : self._whole_bytes]), start - self._taken_ms

    def take_detected(self) -> None:
        """Removes the detected turn, and all before it."""
        assert self.pause_ms is not None
        self._drop_before(self.pause_ms)
        self._taken_ms = self.idle_from = self.pause_ms
        self._forget_turn()

    def take_all(self) -> None:
        """Removes all the whole samples, and ends any turn."""
        self.start_ms = self._taken_ms = self._heard_ms = self.idle_from = self.end_ms
        del self._data[: self._whole_bytes]
        self._forget_turn()

    @property
    def _whole_bytes(self) -> int:
        return len(self._data) - len(self._data) % self.format.sample_bytes

    def _drop_before(self, time_ms: int) -> None:
        if time_ms > self.start_ms:
            del self._data[: (time_ms - self.start_ms) * self.format.bytes_a_ms]
            self.start_ms, self._heard_ms = time_ms, max(self._heard_ms, time_ms)

    def _forget_turn(self) -> None:
        self.turn_ms, self._speech_ms = None, 0
        self._forget_pause()

    def _forget_pause(self) -> None:
        if self._verdict:
            self._verdict.cancel()
        self._silent_from = self.pause_ms = self._verdict = None

    def _between_turns(self, chance: float, detection: TurnDetection) -> TurnEvent | None:
        self._drop_before(self._heard_ms - self._most_ms)
        self._speech_ms = self._speech_ms + WINDOW_MS if chance >= detection.threshold else 0
        if self._speech_ms >= ONSET_MS:
            padding = min(detection.prefix_padding_ms, self._most_ms // 2)
            self.turn_ms = max(self.start_ms, self._heard_ms - self._speech_ms - padding)
            return TurnEvent.STARTED
        timeout = detection.idle_timeout_ms
        if timeout and not self._speech_ms and self._heard_ms - self.idle_from >= timeout:
            self.turn_ms, self.pause_ms = max(self.start_ms, self._heard_ms - timeout), self._heard_ms
            return TurnEvent.TIMED_OUT
        return None

    async def _in_a_turn(self, chance: float, detection: TurnDetection) -> TurnEvent | None:
        assert self.turn_ms is not None
        if self._heard_ms - self.turn_ms + WINDOW_MS > self._most_ms:
            self.pause_ms = self.pause_ms or self._heard_ms
            return TurnEvent.ENDED
        if chance >= detection.threshold:
            paused = self.pause_ms is not None
            self._forget_pause()
            return TurnEvent.RESUMED if paused else None
        if self._silent_from is None:
            if chance >= HYSTERESIS * detection.threshold:
                return None
            self._silent_from = self._heard_ms - WINDOW_MS
        silence, tail = self._heard_ms - self._silent_from, min(TAIL_MS, detection.silence_ms)
        pauses = self.pause_ms is None and silence >= tail
        if pauses:
            self.pause_ms = self._silent_from + tail
        if silence >= await self._silence_to_end(silence, detection):
            return TurnEvent.ENDED
        return TurnEvent.PAUSED if pauses else None

    async def _silence_to_end(self, silence: int, detection: TurnDetection) -> float:
        """Returns the silence, in ms, that ends the turn. It is infinite until Smart Turn's result is due."""
        if detection.type != "semantic_vad" or not self._smart_turn:
            return detection.silence_ms
        if not self._verdict and silence >= ASK_MS:
            assert self.turn_ms is not None
            sound = self._between(max(self.turn_ms, self._heard_ms - 1000 * HEARD_SECONDS), self._heard_ms)
            samples = self.format.as_floats(sound)
            self._verdict = self._smart_turn.chance(samples, self.format.rate)
        if self._verdict and silence >= FINISHED_SILENCE_MS:
            return detection.silence_after(await self._verdict)
        return math.inf

    def _between(self, start_ms: int, end_ms: int) -> bytes:
        start, end = ((each - self.start_ms) * self.format.bytes_a_ms for each in (start_ms, end_ms))
        return bytes(self._data[start:end])
