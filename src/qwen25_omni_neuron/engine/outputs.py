"""What a request gives back."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from qwen25_omni_neuron.inputs.types import Prompt

FinishReason = Literal["stop", "length", "tool_calls"]
Samples = NDArray[np.float32]
NO_SOUND = "The model made no sound"  # opens the warning of passages that have none


@dataclass(frozen=True, kw_only=True)
class PromptTokensDetails:
    """The prompt's tokens by kind. `cached_tokens` of them were reused from an earlier request."""

    text_tokens: int
    audio_tokens: int
    image_tokens: int
    video_tokens: int
    cached_tokens: int


@dataclass(frozen=True, kw_only=True)
class CompletionTokensDetails:
    """The reply's tokens by kind."""

    text_tokens: int
    audio_tokens: int  # speech codes, 50 a second


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Token counts in OpenAI's shape. `completion_tokens` is the text's and the speech's together."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


@dataclass(frozen=True)
class TokenLogprob:
    """A token, and the natural log of the probability that the model gave it before any option applied."""

    token_id: int
    token: str
    bytes: tuple[int, ...]  # in UTF-8. A token can hold part of a character, which `token` cannot show.
    logprob: float
    top_logprobs: tuple["TokenLogprob", ...] = ()  # the likeliest at this step, from the first


@dataclass(frozen=True)
class ToolCall:
    """A function that the model asks the caller to run."""

    id: str
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True, kw_only=True, eq=False)
class Reply:
    """The whole answer to one request."""

    text: str
    token_ids: list[int] = field(repr=False)  # with the end token, where the model gave one
    codes: list[int] = field(repr=False)
    audio: Samples | None = field(repr=False)  # mono, from -1 to 1. None without a voice.
    sample_rate: int
    usage: Usage
    finish_reason: FinishReason
    speech_finish_reason: FinishReason | None
    warnings: list[str]
    timings: dict[str, float]  # seconds
    spoken_text: str | None = field(default=None, repr=False)  # roughly the part of `text` that was spoken
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] | None = field(default=None, repr=False)  # without the end token


@dataclass(frozen=True)
class TextDelta:
    """The next piece of a streamed reply's text."""

    text: str
    logprobs: tuple[TokenLogprob, ...] = field(default=(), repr=False)  # of the tokens since the last piece


@dataclass(frozen=True)
class ToolCallDelta:
    """The next piece of the arguments of a streamed reply's tool call."""

    index: int  # in the reply's `tool_calls`
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, eq=False)
class AudioChunk:
    """The next piece of a streamed reply's speech: mono samples from -1 to 1."""

    audio: Samples = field(repr=False)
    sample_rate: int


@dataclass(frozen=True, eq=False)
class PromptLogprobs:
    """The first event of a request that scores its prompt."""

    scores: np.ndarray  # for each token but the first, as in the Thinker's `empty_scores`


Event = TextDelta | ToolCallDelta | AudioChunk | Reply


@dataclass(frozen=True)
class Score:
    """How likely one choice is."""

    choice: str
    logprob: float  # the natural log of the probability that the reply starts with it
    probability: float  # among the choices, so those of a request add up to 1


class Scores(list[Score]):
    """A `Score` for each choice, in the order in which they were given."""

    def __init__(
        self, scores: Sequence[Score], usage: Usage, warnings: list[str], timings: dict[str, float]
    ) -> None:
        super().__init__(scores)
        self.usage, self.warnings, self.timings = usage, warnings, timings

    @property
    def best(self) -> Score:
        """The most probable choice."""
        return max(self, key=lambda each: each.probability)

    def as_json(self) -> dict[str, Any]:
        """The scores, the best choice, the usage and the warnings."""
        scores, usage = list(map(asdict, self)), asdict(self.usage)
        return {"scores": scores, "best": self.best.choice, "usage": usage, "warnings": self.warnings}


def count_usage(prompts: Sequence[Prompt], cached: int, text: int, codes: int) -> Usage:
    """Returns the usage of a reply with this many tokens of text and of speech."""
    read = sum(map(len, prompts))
    audio, image, video = (sum(each.count(kind) for each in prompts) for kind in ("audio", "image", "video"))
    return Usage(
        prompt_tokens=read,
        completion_tokens=text + codes,
        total_tokens=read + text + codes,
        prompt_tokens_details=PromptTokensDetails(
            text_tokens=read - audio - image - video,
            audio_tokens=audio,
            image_tokens=image,
            video_tokens=video,
            cached_tokens=cached,
        ),
        completion_tokens_details=CompletionTokensDetails(text_tokens=text, audio_tokens=codes),
    )


def as_pcm16(samples: Samples) -> NDArray[np.int16]:
    """Converts samples to 16-bit little-endian integers."""
    return (samples * 32767).round().astype("<i2")


def reply_as_json(reply: Reply) -> dict[str, Any]:
    """Returns every field but the samples."""
    fields = asdict(replace(reply, audio=None))
    del fields["audio"]
    return fields
