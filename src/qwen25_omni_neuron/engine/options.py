"""The options of one request, checked once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from qwen25_omni_neuron.components.buckets import MAX_SPEECH_TOKENS
from qwen25_omni_neuron.components.dit.solver import SOLVERS
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.validation import check_choice, check_number, check_whole

DEFAULT_MAX_NEW_TOKENS = 1024


class RequestOptions(TypedDict, total=False):
    """The keywords of a request. None stands for the default."""

    voice: str | None
    max_new_tokens: int | None
    max_speech_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    stop: str | Sequence[str] | None
    speech_temperature: float | None
    speech_quality: str | None
    use_audio_in_video: bool | None
    seed: int | None


@dataclass(frozen=True, kw_only=True)
class Options:
    voice: str | None = None
    max_new_tokens: int | None = None  # 1,024, or what the context leaves
    max_speech_tokens: int = MAX_SPEECH_TOKENS
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    stop: str | Sequence[str] = ()
    speech_temperature: float = 0.9
    speech_quality: str = "high"
    use_audio_in_video: bool = False
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.max_new_tokens is not None:
            check_whole("max_new_tokens", self.max_new_tokens, 1)
        check_whole("max_speech_tokens", self.max_speech_tokens, 1, MAX_SPEECH_TOKENS)
        check_number("temperature", self.temperature, 0)
        check_whole("top_k", self.top_k, 0)
        check_number("top_p", self.top_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        check_number("speech_temperature", self.speech_temperature, 0)
        check_choice("speech_quality", self.speech_quality, SOLVERS)
        check_choice("use_audio_in_video", self.use_audio_in_video, (True, False))
        if self.seed is not None:
            check_whole("seed", self.seed, -(2**63), 2**64 - 1)
        if not isinstance(self.stop, Sequence) or not all(
            isinstance(text, str) and text for text in self.stops
        ):
            raise InputError(
                f"stop must be a string or a list of strings, none of them empty, not {self.stop!r}.",
                code="invalid_option",
            )

    @classmethod
    def of(cls, **given: Any) -> "Options":
        for name in given:
            check_choice("option", name, cls.__dataclass_fields__)
        return cls(**{name: value for name, value in given.items() if value is not None})

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    @property
    def warnings(self) -> list[str]:
        if self.temperature == 0 and (self.top_k > 1 or self.top_p < 1):
            return ["top_k and top_p have no effect on a greedy reply. Set a temperature above 0 to sample."]
        return []
