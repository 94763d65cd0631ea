"""The body of a chat completion, in OpenAI's, DashScope's and vLLM's spellings."""

import asyncio
import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model

from qwen25_omni_neuron.engine.options import DEFAULT_VOICE, Options, RequestOptions, our_name_for
from qwen25_omni_neuron.inputs.limits import MAX_MESSAGES
from qwen25_omni_neuron.inputs.messages.defaults import with_defaults
from qwen25_omni_neuron.inputs.messages.parsing import MAX_OPTION
from qwen25_omni_neuron.serving.chat.audio import FORMATS
from qwen25_omni_neuron.serving.http.bodies import option_field
from qwen25_omni_neuron.serving.http.errors import HttpError, spelled_as, unsupported, validated
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.serving.turns import SpokenTurns
from qwen25_omni_neuron.serving.voices import VoiceId
from qwen25_omni_neuron.validation import check_choice

# These never change an answer.
IGNORED = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "parallel_tool_calls",
}
# Options that we lack, with the values that ask for nothing. Any other option or value is refused.
NEUTRAL: dict[str, list[Any]] = {
    "n": [1],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
    "response_format": [{"type": "text"}],
    "ignore_eos": [False],
}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _AudioOptions(_Strict):
    voice: str | VoiceId | None = None
    format: str = "wav"


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


_Positive = Annotated[float, Field(gt=0, le=MAX_OPTION)]
_Rates = Annotated[list[_Positive], BeforeValidator(lambda fps: fps if isinstance(fps, list) else [fps])]


class _ProcessorOptions(_Strict):
    use_audio_in_video: bool | list[bool] | None = None
    min_pixels: _Positive | None = None
    max_pixels: _Positive | None = None
    fps: _Rates | None = None


# Every request option keeps its name over HTTP, except the one that OpenAI calls max_tokens.
_SAME_NAME: dict[str, Any] = {
    name: (hint, option_field(name))
    for name, hint in get_type_hints(RequestOptions).items()
    if name != "max_new_tokens"
}
_OptionFields: Any = create_model("OptionFields", **_SAME_NAME)


class ChatBody(_OptionFields):
    """The fields of a chat completion."""

    model_config = ConfigDict(extra="allow", strict=True)

    messages: list[dict[str, Any]] = Field(min_length=1)
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    modalities: list[Literal["text", "audio"]] | None = None
    audio: _AudioOptions | None = None
    max_tokens: int | None = option_field("max_new_tokens", ge=1)
    max_completion_tokens: int | None = option_field("max_new_tokens", ge=1)
    mm_processor_kwargs: _ProcessorOptions | None = None
    speaker: str | None = option_field("voice")


@dataclass(frozen=True)
class ChatRequest:
    """A checked chat request, in the engine's terms."""

    model: str | None
    messages: list[dict[str, Any]]
    options: Options
    spellings: dict[str, str]  # the client's name for each option that has several
    audio_format: str
    stream: bool
    include_usage: bool


async def parse_chat(raw: Any, service: Service) -> ChatRequest:
    """Checks a body, and replaces each earlier spoken turn with its transcript."""
    body = await asyncio.to_thread(_checked_body, raw)
    audio = body.audio or _AudioOptions()
    check_choice("audio.format", audio.format, FORMATS, code="unknown_format")
    voice_field, voice = _voice(body)
    limit_field = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
    spellings = {"voice": voice_field, "max_new_tokens": limit_field}
    given = {name: getattr(body, name) for name in _SAME_NAME} | {
        "voice": voice,
        "max_new_tokens": getattr(body, limit_field),
        "top_k": 0 if body.top_k == -1 else body.top_k,  # vLLM's way to turn it off
        "use_audio_in_video": _uses_sound(body),
    }
    with spelled_as(spellings):
        options = service.options(**given)
    messages = body.messages
    if len(messages) <= MAX_MESSAGES:  # more would hold up the event loop, and are refused later
        messages = [await _message(message, index, service.turns) for index, message in enumerate(messages)]
    processor = body.mm_processor_kwargs or _ProcessorOptions()
    if defaults := processor.model_dump(exclude={"use_audio_in_video"}, exclude_none=True):
        with spelled_as({name: f"mm_processor_kwargs.{name}" for name in defaults}):
            messages = await asyncio.to_thread(with_defaults, messages, **defaults)
    usage = bool(body.stream_options and body.stream_options.include_usage)
    return ChatRequest(body.model, messages, options, spellings, audio.format, bool(body.stream), usage)


def _checked_body(raw: Any) -> ChatBody:
    if not isinstance(raw, dict):
        raise HttpError(400, "invalid_option", "The body must be a JSON object with `messages`.")
    body = validated(ChatBody, raw)
    for name, value in body.model_extra.items():
        if value is not None and name not in IGNORED and value not in NEUTRAL.get(name, []):
            if ours := our_name_for(name):
                raise unsupported(name, f"Use {ours.replace('max_new_tokens', 'max_tokens')}")
            only = f", or set it to {json.dumps(NEUTRAL[name][0])}" if name in NEUTRAL else ""
            raise unsupported(name, f"Leave it out{only}")
    return body


def _voice(body: ChatBody) -> tuple[str, str | None]:
    """The field that names the voice, and the voice, which is None for a reply in text alone."""
    named = {"audio.voice": body.audio and body.audio.voice, "voice": body.voice, "speaker": body.speaker}
    field = next((name for name, value in named.items() if value is not None), "audio.voice")
    voice = named[field]
    speaks = "audio" in body.modalities if body.modalities is not None else bool(body.audio or voice)
    if not speaks:
        return field, None
    return field, DEFAULT_VOICE if voice is None else voice if isinstance(voice, str) else voice.id


def _uses_sound(body: ChatBody) -> bool | None:
    given = body.mm_processor_kwargs.use_audio_in_video if body.mm_processor_kwargs else None
    if isinstance(given, list):
        if len(set(given)) > 1:
            problem = "use_audio_in_video must be the same for all videos."
            raise HttpError(400, "unsupported_option", problem, "mm_processor_kwargs")
        given = any(given)
    return body.use_audio_in_video if given is None else given


async def _message(message: dict[str, Any], index: int, turns: SpokenTurns) -> dict[str, Any]:
    place = f"messages[{index}]"
    if message.get("tool_calls") or message.get("function_call"):
        raise HttpError(400, "unsupported_option", f"{place} calls a tool, which is not supported.", place)
    audio = message.get("audio")
    if message.get("role") != "assistant" or not isinstance(audio, dict):
        return message  # whole, so that media outside `content` is refused and not lost
    text = await turns.get(audio["id"]) if isinstance(audio.get("id"), str) else None
    if text is None:
        text = message.get("content") or audio.get("transcript")
    if text is None:
        problem = f"The audio.id of {place} is unknown or has expired. Send its transcript as content."
        raise HttpError(400, "audio_not_found", problem, f"{place}.audio.id")
    return {**message, "content": text, "audio": None}
