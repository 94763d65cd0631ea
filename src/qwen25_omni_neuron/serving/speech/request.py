"""The body of a request for speech."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from qwen25_omni_neuron.serving.audio_formats import MEDIA_TYPES
from qwen25_omni_neuron.serving.http.bodies import option_field
from qwen25_omni_neuron.serving.http.errors import HttpError, unsupported, validated
from qwen25_omni_neuron.serving.speech.tempo import FASTEST, SLOWEST
from qwen25_omni_neuron.serving.voices import VoiceId
from qwen25_omni_neuron.validation import check_choice

MAX_INPUT_CHARACTERS = 4096  # as at OpenAI


class SpeechBody(BaseModel):
    """The fields of a request for speech."""

    model_config = ConfigDict(extra="allow", strict=True)

    input: str = Field(max_length=MAX_INPUT_CHARACTERS, description="The words to speak.")
    model: str | None = None
    voice: str | VoiceId | None = option_field("voice")
    response_format: str | None = Field(None, description=f"One of {', '.join(MEDIA_TYPES)}. By default mp3.")
    stream_format: Literal["audio", "sse"] | None = None
    speed: float | None = Field(None, ge=SLOWEST, le=FASTEST)
    max_speech_tokens: int | None = option_field("max_speech_tokens")
    speech_temperature: float | None = option_field("speech_temperature")
    speech_quality: str | None = option_field("speech_quality")
    seed: int | None = option_field("seed")

    @property
    def audio_format(self) -> str:
        """The `response_format`, or its default."""
        return "mp3" if self.response_format is None else self.response_format


def parse_speech(raw: Any) -> SpeechBody:
    """Checks a body. The engine checks the text, the voice and its own options."""
    if not isinstance(raw, dict):
        raise HttpError(400, "invalid_option", "The body must be a JSON object with `input`.")
    body = validated(SpeechBody, raw)
    for name, value in (body.model_extra or {}).items():
        if value not in (None, "") and name != "user":
            raise unsupported(name)
    check_choice("response_format", body.audio_format, MEDIA_TYPES, code="unknown_format")
    return body
