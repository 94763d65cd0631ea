"""OpenAI's names for voices, for clients that can send no other."""

from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict

from qwen25_omni_neuron.engine.options import DEFAULT_VOICE

OPENAI_VOICES = {
    **dict.fromkeys(("alloy", "coral", "marin", "nova", "sage", "shimmer"), DEFAULT_VOICE),
    **dict.fromkeys(("ash", "ballad", "cedar", "echo", "fable", "onyx", "verse"), "Ethan"),
}


class VoiceId(BaseModel):
    """OpenAI's form for a voice that is not one of its own."""

    model_config = ConfigDict(extra="forbid", strict=True)

    id: str


def voice_named(name: str, voices: Sequence[str]) -> str:
    """Returns the one of `voices` that an OpenAI name stands for. Any other name is returned as it is."""
    if name not in OPENAI_VOICES or name in map(str.lower, voices) or not voices:
        return name
    return OPENAI_VOICES[name] if OPENAI_VOICES[name] in voices else voices[0]
