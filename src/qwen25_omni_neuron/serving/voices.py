"""OpenAI's names for voices, for clients that can send no other."""

from collections.abc import Sequence

DEFAULT_VOICE = "Chelsie"
OPENAI_VOICES = {
    **dict.fromkeys(("alloy", "coral", "marin", "nova", "sage", "shimmer"), "Chelsie"),
    **dict.fromkeys(("ash", "ballad", "cedar", "echo", "fable", "onyx", "verse"), "Ethan"),
}


def voice_named(name: str, voices: Sequence[str]) -> str:
    """Returns the one of `voices` that an OpenAI name stands for. Any other name is returned as it is."""
    if name in voices or name not in OPENAI_VOICES or not voices:
        return name
    return OPENAI_VOICES[name] if OPENAI_VOICES[name] in voices else voices[0]
