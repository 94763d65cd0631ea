"""`Transcript`: what the model wrote for a recording."""

from collections.abc import Mapping
from dataclasses import dataclass

from qwen25_omni_neuron.engine.outputs import Reply
from qwen25_omni_neuron.transcription.joining import join
from qwen25_omni_neuron.transcription.pieces import Piece
from qwen25_omni_neuron.transcription.recording import Recording
from qwen25_omni_neuron.transcription.subtitles import Segment, as_srt, as_vtt

NOTHING_HEARD = (
    "Nothing was transcribed, because the sound is all silence or faint, steady noise. If it holds a voice, "
    "make it louder."
)


@dataclass(frozen=True, repr=False, eq=False)
class Transcript:
    """A recording's text, whole and in timed segments."""

    recording: Recording
    replies: Mapping[Piece, Reply]

    @property
    def text(self) -> str:
        """The whole text. It is empty for silence."""
        return join(segment.text for segment in self.segments)

    @property
    def segments(self) -> list[Segment]:
        """Each stretch that has text, in order."""
        return [Segment(piece.start, piece.end, reply.text.strip()) for piece, reply in self.written]

    @property
    def duration(self) -> float:
        """The recording's length in seconds."""
        return self.recording.duration

    @property
    def warnings(self) -> list[str]:
        """Sentences about sound that was left out or could not be read, and text that was cut."""
        if not self.recording.pieces:
            return [*self.recording.losses.warnings, NOTHING_HEARD]
        cut = f"The transcript is cut in {self.cut_share}, where the model did not stop by itself."
        return self.recording.losses.warnings + ([cut] if self.cut else [])

    def srt(self) -> str:
        """Returns the segments as SubRip subtitles. Transcribe with `subtitles=True` for short ones."""
        return as_srt(self.segments)

    def vtt(self) -> str:
        """Returns the same subtitles as WebVTT."""
        return as_vtt(self.segments)

    @property
    def written(self) -> list[tuple[Piece, Reply]]:
        """The piece and the reply behind each segment."""
        pairs = ((piece, self.replies[piece]) for piece in self.recording.pieces)
        return [(piece, reply) for piece, reply in pairs if reply.text.strip()]

    @property
    def cut(self) -> list[Piece]:
        """The pieces in which the model reached its limit of tokens."""
        return [piece for piece in self.recording.pieces if self.replies[piece].finish_reason == "length"]

    @property
    def cut_share(self) -> str:
        """How many pieces are cut, in words."""
        return f"{len(self.cut)} of {len(self.replies)} pieces"

    def __repr__(self) -> str:
        return f"Transcript(text={self.text!r}, duration={self.duration}, warnings={self.warnings})"
