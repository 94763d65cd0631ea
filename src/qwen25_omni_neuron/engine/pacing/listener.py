"""Someone who plays a speech as it arrives, and the chunks of it that are still to be made."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from qwen25_omni_neuron.components.buckets import CODES_PER_CALL

# A player's buffer for the network hides a chunk that is this late. After that, the listener has run dry.
NETWORK_SECONDS = 0.05
# A passage whose text is still being written is expected to have this many tokens, or a few more than it has.
PASSAGE_TOKENS, MORE_TOKENS = 160, 24


class ChunkWork(NamedTuple):
    """One chunk of a stream, and the work between its codes and its sound."""

    codes: int  # how many it needs, from the start of the speech
    blocks: int  # of the DiT's tile
    evaluations: int
    frames: int  # that the vocoder computes
    start: float  # seconds into the speech
    end: float


@dataclass
class SpeechProgress:
    """How far the stages of a speech have come. Each stage keeps its own fields up to date."""

    opening_tokens: int = 0  # of the first passage
    text_start: int = 0  # the code at which the Talker's passage begins
    text_end: int = 0  # the code up to which that passage has text, at one token a code
    text_ended: bool = False
    codes: int = 0
    codes_ended: bool = False
    solved: int = 0  # the chunks that the DiT has solved
    frames: int = 0  # that the vocoder has computed

    @property
    def is_opening(self) -> bool:
        """Whether the Talker has yet to come to the steady part, after the first passage's text."""
        return not self.text_start and (not self.text_ended or self.codes < self.text_end + CODES_PER_CALL)

    @property
    def expected_text_end(self) -> int:
        """`text_end`, once the passage's text has ended."""
        if self.text_ended:
            return self.text_end
        return max(self.text_start + PASSAGE_TOKENS, self.text_end + MORE_TOKENS)


@dataclass(eq=False)
class Listener:
    """One stream's playback. Its sound is held until it can play without a gap, and again if it runs dry."""

    asked: float  # when the request began
    plan: Callable[[int], Iterator[ChunkWork]]  # its chunks without end, given the first passage's tokens
    progress: SpeechProgress = field(default_factory=SpeechProgress)
    speed: float = 1.0  # at which it plays. All its times are the player's.
    origin: float = 0.0  # when its speech began to play, but for any pauses
    made: float = 0.0  # seconds of sound
    sent: float = 0.0
    is_held: bool = False  # its unsent sound is kept back, and is not merely about to go
    _planned_for: int = -1
    _pieces: list[ChunkWork] = field(default_factory=list)
    _later: Iterator[ChunkWork] = field(default_factory=lambda: iter(()))
    _finished: int = 0  # the chunks whose sound has been made

    @property
    def place(self) -> float:
        """Its priority among the held streams: when its next sound is due, as `due` counts."""
        return self.asked - self.sent + self.made

    def is_playing(self, now: float) -> bool:
        """Whether the listener has been sent sound, and has not run out of it."""
        return self.sent > 0 and now <= self.origin + self.sent + NETWORK_SECONDS

    def receive(self, now: float) -> None:
        """Notes that the listener was sent all the sound that has been made."""
        if not self.is_playing(now):
            self.origin = now - self.sent
        self.sent, self.is_held = self.made, False

    def chunks(self) -> Iterator[tuple[int, ChunkWork]]:
        """Yields each chunk whose sound is not all made, with its number, as far as the speech may go."""
        progress = self.progress
        tokens = progress.opening_tokens if progress.text_start else progress.expected_text_end
        if tokens != self._planned_for:
            self._planned_for, self._pieces, self._later, self._finished = tokens, [], self.plan(tokens), 0
        number = self._finished
        while not (progress.codes_ended and number and self._piece(number - 1).codes > progress.codes):
            piece = self._piece(number)
            if number < progress.solved and piece.end <= self.made + 0.01 / self.speed:  # a frame
                self._finished = number + 1
            else:
                yield number, piece
            number += 1

    def due(self, stage: str, now: float) -> float | None:
        """When the sound that a stage is working on is needed. None is for text that no chunk waits for.

        A held stream's unsent sound is due from when the request began, so a stream that ran dry goes first.
        """
        progress = self.progress
        if stage == "thinker" and progress.text_ended:
            return None
        codes = {"thinker": progress.text_end, "talker": progress.codes}.get(stage, 0)
        solved = progress.solved if stage == "dit" else 0
        starts = (each.start for number, each in self.chunks() if each.codes > codes and number >= solved)
        origin = self.origin if self.is_playing(now) else self.asked - self.sent
        return origin + max(self.made, next(starts, 0))

    def _piece(self, number: int) -> ChunkWork:
        while len(self._pieces) <= number:
            piece = next(self._later)
            self._pieces.append(piece._replace(start=piece.start / self.speed, end=piece.end / self.speed))
        return self._pieces[number]
