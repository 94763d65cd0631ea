"""Reports that words may be missing from speech, by header or error, as an audio file holds no warnings."""

import string
import sys
from collections.abc import Sequence
from urllib.parse import quote

from qwen25_omni_neuron.components.buckets import CODES_A_SECOND
from qwen25_omni_neuron.engine.outputs import NO_SOUND, Reply
from qwen25_omni_neuron.inputs.script.passages import LEAST_SECONDS
from qwen25_omni_neuron.inputs.script.sentences import seconds_to_say, split_text
from qwen25_omni_neuron.serving.http.errors import HttpError

_UNESCAPED = " " + string.punctuation.replace("%", "")


def foreseen_warnings(text: str, max_speech_tokens: int | None) -> list[str]:
    """Warns if the limit gives some passage of the text less time than a slow speaker needs."""
    if max_speech_tokens is None:
        return []
    allowed = (max_speech_tokens - 1) / CODES_A_SECOND  # the last code is dropped
    if allowed >= LEAST_SECONDS:  # passages are then sized to fit the limit
        return []
    needed = max(map(seconds_to_say, split_text(text, LEAST_SECONDS, sys.maxsize)))
    if needed <= allowed:
        return []
    return [
        f"Words may be missing: max_speech_tokens is {max_speech_tokens}, which allows a passage "
        f"{allowed:.2f} s, and the longest may need {needed:.2f} s. Raise it."
    ]


def warning_header(warnings: Sequence[str]) -> dict[str, str]:
    """Puts warnings in one header. Whatever is not printable ASCII is percent-encoded as UTF-8."""
    return {"X-Warning": quote(" ".join(warnings), _UNESCAPED, errors="replace")} if warnings else {}


def check_all_spoken(reply: Reply, max_speech_tokens: int | None) -> None:
    """Raises an error if a passage had no sound, or was cut although the caller had set no limit."""
    for warning in reply.warnings:
        if warning.startswith(NO_SOUND):
            raise HttpError(500, "speech_incomplete", f"{warning} Try again, or with another seed.")
    if max_speech_tokens is None and reply.speech_finish_reason == "length":
        raise HttpError(500, "speech_incomplete", " ".join(reply.warnings))
