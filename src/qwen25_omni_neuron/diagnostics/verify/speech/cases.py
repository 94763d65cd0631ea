"""The ways of speaking that are judged, and what a speaker returns."""

from dataclasses import dataclass
from typing import Literal

from qwen25_omni_neuron.components.dit.solver import SOLVERS
from qwen25_omni_neuron.diagnostics.verify.speech.texts import Language
from qwen25_omni_neuron.engine.outputs import Samples

Kind = Literal["chat", "text-to-speech", "long-reply", "persona", "tools"]


@dataclass(frozen=True)
class SpeechCase:
    """One way of asking for speech. The defaults are those of `generate`."""

    kind: Kind = "chat"
    quality: str = "high"
    streamed: bool = False

    @property
    def name(self) -> str:
        """Its name in the table, the report and the files, such as "live-streamed" or "persona"."""
        way = "streamed" if self.streamed else "whole"
        return f"{self.quality}-{way}" if self.kind == "chat" else self.kind

    def texts(self, language: Language) -> tuple[str, ...]:
        """The texts to speak, one in each request."""
        return (language.long_text,) if self.kind == "long-reply" else language.short_texts


@dataclass(frozen=True, eq=False)
class Utterance:
    """A reply's text, which may not be the one that was asked for, and its sound at 24 kHz."""

    text: str
    sound: Samples
    passages: int = 1


BASELINE = SpeechCase()
QUALITY_CASES = tuple(
    SpeechCase("chat", quality, streamed) for quality in SOLVERS for streamed in (False, True)
)
# Each of the last four differs from the baseline in one thing, so a failure points to that thing.
CASES = (
    *QUALITY_CASES,
    SpeechCase("text-to-speech"),
    SpeechCase("long-reply"),
    SpeechCase("persona"),
    SpeechCase("tools"),
)
