"""The user's sound as it arrives, and where each of their turns begins and ends.

Times are milliseconds of sound since the session began, so nothing here depends on the clock.
"""

from collections.abc import AsyncIterator
from enum import Enum, auto

from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.realtime.formats import Format
from qwen25_omni_neuron.serving.realtime.settings import TurnDetection
from qwen25_omni_neuron.serving.realtime.voice_activity import WINDOW_MS, VoiceActivity

ONSET_MS = 2 * WINDOW_MS  # less is a click
TAIL_MS = 100  # of silence in a turn's clip. The clip is known from then on, so its reply can start.
HYSTERESIS = 0.7  # speech goes on until its chance falls to this share of the threshold
WINDOWS_AT_ONCE = 32  # a long append takes turns with other sessions' sound


class Turn(Enum):
    """What can happen to a turn."""

    STARTED = auto()
    PAUSED = auto()  # it may be over
    RESUMED = auto()
    ENDED = auto()


class InputBuffer:
    """The sound that has not been committed, in the client's own format."""

    def __init__(self, form: Format, most_ms: int, start_ms: int = 0) -> None:
        self.format, self.start_ms, self._most_ms = form, start_ms, most_ms
        self._data, self._activity = bytearray(), VoiceActivity(form)
        self._heard_ms = start_ms  # the detector has come this far
        self._speech_ms = 0  # in a row, before a turn starts
        self.speaking = False
        self._silent_from: int | None = None
        self.pause_ms: int | None = None  # where the turn's clip ends, unless the user goes on

    @property
    def end_ms(self) -> int:
        """Where the sound so far ends."""
        return self.start_ms + len(self._data) // self.format.bytes_a_ms

    def append(self, data: bytes) -> None:
        """Adds sound that the client will commit itself."""
        if len(self._data) + len(data) > self._most_ms * self.format.bytes_a_ms:
            message = f"The audio buffer holds at most {self._most_ms / 1000:g} s. Commit it or clear it."
            raise HttpError(400, "input_audio_buffer_full", message, "audio")
        self._data += data
        self._forget_turn()  # detection may have been turned off in the middle of one

    async def detect(self, data: bytes, detection: TurnDetection) -> AsyncIterator[Turn]:
        """Adds sound, and yields what happens in it. After `ENDED`, take the clip before going on."""
        self._data += data
        while windows := min((self.end_ms - self._heard_ms) // WINDOW_MS, WINDOWS_AT_ONCE):
            sound = self._between(self._heard_ms, self._heard_ms + windows * WINDOW_MS)
            for chance in await self._activity.chances(sound):
                self._heard_ms += WINDOW_MS
                if change := (self._in_a_turn if self.speaking else self._between_turns)(chance, detection):
                    yield change

    def clip(self) -> bytes:
        """The turn up to its pause, or else all the whole samples."""
        if self.pause_ms is not None:
            return self._between(self.start_ms, self.pause_ms)
        return bytes(self._data[: len(self._data) // self.format.sample_bytes * self.format.sample_bytes])

    def take(self) -> bytes:
        """Removes the clip, and ends any turn."""
        clip = self.clip()
        del self._data[: len(clip)]
        self.start_ms += len(clip) // self.format.bytes_a_ms
        self._heard_ms = max(self._heard_ms, self.start_ms)
        self._forget_turn()
        return clip

    def _forget_turn(self) -> None:
        self.speaking, self._speech_ms, self._silent_from, self.pause_ms = False, 0, None, None

    def _between_turns(self, chance: float, detection: TurnDetection) -> Turn | None:
        self._speech_ms = self._speech_ms + WINDOW_MS if chance >= detection.threshold else 0
        padding = min(detection.prefix_padding_ms, self._most_ms // 2)
        needed_from = max(self.start_ms, self._heard_ms - self._speech_ms - padding)
        del self._data[: (needed_from - self.start_ms) * self.format.bytes_a_ms]
        self.start_ms, self.speaking = needed_from, self._speech_ms >= ONSET_MS
        return Turn.STARTED if self.speaking else None

    def _in_a_turn(self, chance: float, detection: TurnDetection) -> Turn | None:
        if self._heard_ms - self.start_ms + WINDOW_MS > self._most_ms:
            self.pause_ms = self.pause_ms or self._heard_ms
            return Turn.ENDED
        if chance >= detection.threshold:
            paused, self._silent_from, self.pause_ms = self.pause_ms is not None, None, None
            return Turn.RESUMED if paused else None
        if self._silent_from is None:
            if chance >= HYSTERESIS * detection.threshold:
                return None
            self._silent_from = self._heard_ms - WINDOW_MS
        silence, tail = self._heard_ms - self._silent_from, min(TAIL_MS, detection.silence_duration_ms)
        pauses = self.pause_ms is None and silence >= tail
        if pauses:
            self.pause_ms = self._silent_from + tail
        return Turn.ENDED if silence >= detection.silence_duration_ms else Turn.PAUSED if pauses else None

    def _between(self, start_ms: int, end_ms: int) -> bytes:
        start, end = ((each - self.start_ms) * self.format.bytes_a_ms for each in (start_ms, end_ms))
        return bytes(self._data[start:end])
