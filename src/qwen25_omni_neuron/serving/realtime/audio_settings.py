"""The `audio` object of a session's settings."""

from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from qwen25_omni_neuron.engine.options import DEFAULT_VOICE
from qwen25_omni_neuron.serving.http.errors import unsupported
from qwen25_omni_neuron.serving.realtime.fields import Fields, Name, Unused
from qwen25_omni_neuron.serving.realtime.formats import FORMATS, Format
from qwen25_omni_neuron.serving.speech.tempo import FASTEST, SLOWEST
from qwen25_omni_neuron.transcription.languages import language_name

MAX_WAIT_MS = 10_000
# By eagerness: the silence that ends a turn that Smart Turn finds unfinished, and any turn without it.
LONGEST_SILENCE_MS = {"high": 2000, "auto": 4000, "medium": 4000, "low": 8000}
SILENCE_MS = {"high": 300, "auto": 500, "medium": 500, "low": 1000}
# Most pauses within a turn are short, so the shortest wait needs a high chance that the sentence is over.
FINISHED_CHANCE, FINISHED_SILENCE_MS, UNSURE_SILENCE_MS = 0.9, 256, 768


class _FormatChoice(Fields):
    FORM: ClassVar = 'an object such as {"type": "audio/pcm"}'
    IS_ONE_VALUE: ClassVar = True

    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None

    @model_validator(mode="after")
    def _has_its_rate(self) -> Self:
        if self.rate not in (None, rate := FORMATS[self.type].rate):
            raise unsupported("rate", f"{self.type} is always {rate:,} Hz, so resample the sound")
        self.rate = rate if self.type == "audio/pcm" else None
        return self


class TurnDetection(Fields):
    """When the user's turn begins and ends."""

    RESETTABLE: ClassVar = {
        "threshold",
        "prefix_padding_ms",
        "silence_duration_ms",
        "eagerness",
        "create_response",
        "interrupt_response",
        "idle_timeout_ms",
    }

    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=300, ge=0, le=MAX_WAIT_MS)
    silence_duration_ms: int = Field(default=SILENCE_MS["auto"], ge=0, le=MAX_WAIT_MS)
    eagerness: Literal["low", "medium", "high", "auto"] | None = None
    create_response: bool = True
    interrupt_response: bool = True
    idle_timeout_ms: int | None = Field(default=None, ge=1000, le=600_000)

    @property
    def silence_ms(self) -> int:
        """The silence that ends a turn, unless Smart Turn judges it."""
        if self.type == "semantic_vad" and self.eagerness:
            return SILENCE_MS[self.eagerness]
        return self.silence_duration_ms

    def silence_after(self, chance: float) -> float:
        """The ms of silence that end a turn, given Smart Turn's probability that it is finished."""
        silences = LONGEST_SILENCE_MS[self.eagerness or "auto"], UNSURE_SILENCE_MS, FINISHED_SILENCE_MS
        return float(np.interp(chance, (0, 0.5, FINISHED_CHANCE), silences))


class Transcription(Fields):
    """How the user's words are transcribed. Whatever `model` names, this server's model does it."""

    NEUTRAL: ClassVar = {"keywords": [[]], "languages": [[]]}
    RESETTABLE: ClassVar = {"model", "language", "prompt"}

    model: Name | None = None
    delay: Unused = False
    language: str = Field(default="", max_length=64)
    prompt: str = Field(default="", max_length=2000)

    @field_validator("language")
    @classmethod
    def _is_known(cls, language: str) -> str:
        language_name(language)
        return language


class _Sound(Fields):
    format: _FormatChoice = _FormatChoice()

    @property
    def wire_format(self) -> Format:
        return FORMATS[self.format.type]


class _Input(_Sound):
    NULLABLE: ClassVar = {"transcription", "turn_detection"}

    noise_reduction: Unused = False
    transcription: Transcription | None = None
    turn_detection: TurnDetection | None = TurnDetection()


class _Output(_Sound):
    RESETTABLE: ClassVar = {"speed"}

    voice: Name = DEFAULT_VOICE
    speed: float = Field(default=1.0, ge=SLOWEST, le=FASTEST)

    @field_validator("voice", mode="before")
    @classmethod
    def _named(cls, voice: Any) -> Any:
        return voice.get("id") if isinstance(voice, dict) else voice


class Audio(Fields):
    """The settings of the sound in each direction."""

    input: _Input = _Input()
    output: _Output = _Output()
