"""What the model is asked to do with each piece of a recording."""

from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

import numpy as np

from qwen25_omni_neuron.engine.options import Options, UncachedOptions
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.transcription.languages import language_name
from qwen25_omni_neuron.transcription.pieces import Piece
from qwen25_omni_neuron.validation import brief, check_choice, check_whole

MAX_PROMPT_CHARACTERS = 100_000
MAX_TRACK = 1000  # FFmpeg opens no file with more


class TranscriptionOptions(TypedDict, total=False):
    """The keywords of `transcribe`. None stands for the default."""

    language: str | None
    prompt: str | None
    translate: bool | None
    subtitles: bool | None
    punctuation: bool | None
    audio_track: int | None
    temperature: float | None
    seed: int | None


@dataclass(frozen=True)
class Task:
    """Checked `TranscriptionOptions`. Make one with `checked_task`."""

    language: str  # the name of the one that is spoken, or empty
    prompt: str
    translate: bool
    subtitles: bool
    punctuation: bool
    temperature: float
    seed: int | None
    audio_track: int | None
    logprobs: bool = False

    def messages(self, sound: np.ndarray) -> list[dict[str, Any]]:
        """Makes the conversation that asks for the text of `sound`."""
        system = f"You are a speech {'translation' if self.translate else 'recognition'} model."
        context = f"Context, for names and spelling only: {self.prompt}\n" if self.prompt else ""
        content = [{"type": "text", "text": context + self._instruction()}, {"type": "audio", "audio": sound}]
        return [{"role": "system", "content": system}, {"role": "user", "content": content}]

    def options(self, max_new_tokens: int) -> Options:
        """Makes the options of one piece's request."""
        return UncachedOptions(
            temperature=self.temperature,
            seed=self.seed,
            logprobs=self.logprobs,
            max_new_tokens=max_new_tokens,
        )

    def request(self, piece: Piece, samples: np.ndarray) -> tuple[list[dict[str, Any]], Options]:
        """Returns the messages and the options that transcribe a piece, given its own samples."""
        return self.messages(samples), self.options(piece.max_tokens)

    def _instruction(self) -> str:
        # The wording is that of Qwen's cookbook, universal_audio_understanding.ipynb. That has no prompt for
        # a punctuated transcript, so we change "without any punctuation marks" to "with punctuation marks".
        spoken = f"{self.language} " if self.language else ""
        bare = " without any punctuation marks"
        if self.translate:
            marks = "" if self.punctuation else bare
            return f"Listen to the provided {spoken}speech and produce a translation in English text{marks}."
        if self.language == "Chinese":
            return f"请将这段中文语音转换为纯文本，{'加上' if self.punctuation else '去掉'}标点符号。"  # noqa: RUF001
        marks = " with punctuation marks" if self.punctuation else bare
        return f"Transcribe the {spoken}audio into text{marks}."


def checked_task(**given: Unpack[TranscriptionOptions]) -> Task:
    """Checks the options, and fills in their defaults."""
    for name, value in given.items():
        check_choice("option", name, TranscriptionOptions.__annotations__)
        if name in ("translate", "subtitles", "punctuation") and value is not None:
            check_choice(name, value, (True, False))
        elif name in ("language", "prompt") and not isinstance(value, str | None):
            message = f"{name} must be a string, not {brief(value)}."
            raise InputError(message, code="invalid_option", option=name)
    if len(prompt := given.get("prompt") or "") > MAX_PROMPT_CHARACTERS:
        message = f"prompt has more than {MAX_PROMPT_CHARACTERS:,} characters. Shorten it."
        raise InputError(message, code="invalid_option", option="prompt")
    if (track := given.get("audio_track")) is not None:
        check_whole("audio_track", track, 1, MAX_TRACK)
    sampling = Options(temperature=given.get("temperature"), seed=given.get("seed"))
    translate, subtitles = bool(given.get("translate")), bool(given.get("subtitles"))
    punctuation = given.get("punctuation")
    return Task(
        language=language_name(given.get("language") or ""),
        prompt=prompt,
        translate=translate,
        subtitles=subtitles,
        punctuation=translate or subtitles if punctuation is None else punctuation,
        temperature=sampling.temperature,
        seed=sampling.seed,
        audio_track=track,
    )
