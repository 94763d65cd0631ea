"""The body of a chat completion, in OpenAI's, DashScope's and vLLM's spellings."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from qwen25_omni_neuron.engine.options import DEFAULT_VOICE, OPTIONS, SPEECH_OPTIONS, Options
from qwen25_omni_neuron.inputs.limits import MAX_MESSAGES
from qwen25_omni_neuron.inputs.messages.defaults import with_defaults
from qwen25_omni_neuron.inputs.messages.parsing import MAX_OPTION, MAX_PARTS
from qwen25_omni_neuron.serving.chat.audio import FORMATS
from qwen25_omni_neuron.serving.chat.ignored import ignored_fields
from qwen25_omni_neuron.serving.http.bodies import IGNORED, checked_body, option_field, option_fields
from qwen25_omni_neuron.serving.http.errors import HttpError, spelled_as
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.serving.turns import SpokenTurns
from qwen25_omni_neuron.serving.voices import VoiceId
from qwen25_omni_neuron.validation import check_choice

_CURES = {"functions": "Use tools", "function_call": "Use tool_choice", "max_new_tokens": "Use max_tokens"}
_HINTS = ("prompt_cache_breakpoint", "annotations")  # keys of a part


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _AudioOptions(_Strict):
    voice: str | VoiceId | None = None
    format: str = "wav"


class StreamOptions(BaseModel):
    """OpenAI's `stream_options`."""

    model_config = ConfigDict(extra="allow")

    include_usage: bool | None = None

    @property
    def ignored(self) -> list[str]:
        """The paths of its other fields, which have no effect."""
        return ignored_fields(dict(self), "stream_options", ["include_usage"])


_Positive = Annotated[float, Field(gt=0, le=MAX_OPTION)]
_Rates = Annotated[list[_Positive], BeforeValidator(lambda fps: fps if isinstance(fps, list) else [fps])]


class ProcessorOptions(_Strict):
    """vLLM's `mm_processor_kwargs`."""

    use_audio_in_video: bool | list[bool] | None = None
    min_pixels: _Positive | None = None
    max_pixels: _Positive | None = None
    fps: _Rates | None = None


# Every request option keeps its name over HTTP, except the one that OpenAI calls max_tokens.
_SAME_NAME = [name for name in OPTIONS if name != "max_new_tokens"]
_OptionFields: Any = option_fields(_SAME_NAME)


class ChatBody(_OptionFields):
    """The fields of a chat completion."""

    model_config = ConfigDict(strict=True)

    messages: list[dict[str, Any]] = Field(min_length=1)
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    modalities: list[Literal["text", "audio"]] | None = None
    audio: _AudioOptions | None = None
    max_tokens: int | None = option_field("max_new_tokens", ge=1)
    max_completion_tokens: int | None = option_field("max_new_tokens", ge=1)
    mm_processor_kwargs: ProcessorOptions | None = None
    speaker: str | None = option_field("voice")
    add_generation_prompt: bool | None = None  # vLLM's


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
    ignored: list[str]  # the paths of the fields that have no effect


async def parse_chat(raw: Any, service: Service) -> ChatRequest:
    """Checks a body, and replaces each earlier spoken turn with its transcript."""
    body = await asyncio.to_thread(checked_body, ChatBody, raw, "messages", _CURES)
    if body.add_generation_prompt == bool(body.continue_final_message):
        problem = (
            "add_generation_prompt must be the opposite of continue_final_message. Leave it out, and set "
            "continue_final_message if the reply is to go on with the last message."
        )
        raise HttpError(400, "unsupported_option", problem, "add_generation_prompt")
    audio = body.audio or _AudioOptions()
    check_choice("audio.format", audio.format, FORMATS, code="unknown_format")
    voice_field, voice = _voice(body)
    limit_field = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
    spellings = {"voice": voice_field, "max_new_tokens": limit_field}
    given = {name: getattr(body, name) for name in _SAME_NAME} | {
        "voice": voice,
        "max_new_tokens": getattr(body, limit_field),
        "stop": body.stop or None,
        "top_k": 0 if body.top_k == -1 else body.top_k,  # vLLM's way to turn it off
        "use_audio_in_video": _uses_sound(body),
    }
    with spelled_as(spellings):
        options = await asyncio.to_thread(service.options, **given)  # schemas take time to check
    messages, ignored = body.messages, _ignored_options(raw, body, speaks=voice is not None)
    if len(messages) <= MAX_MESSAGES:  # more would hold up the event loop, and are refused later
        messages = [await _message(message, index, service.turns) for index, message in enumerate(messages)]
        ignored += await asyncio.to_thread(_ignored_in_messages, body.messages, messages)
    processor = body.mm_processor_kwargs or ProcessorOptions()
    if defaults := processor.model_dump(exclude={"use_audio_in_video"}, exclude_none=True):
        with spelled_as({name: f"mm_processor_kwargs.{name}" for name in defaults}):
            messages = await asyncio.to_thread(with_defaults, messages, **defaults)
    usage = bool(body.stream_options and body.stream_options.include_usage)
    return ChatRequest(
        body.model, messages, options, spellings, audio.format, bool(body.stream), usage, ignored
    )


def _ignored_options(raw: dict[str, Any], body: ChatBody, speaks: bool) -> list[str]:
    names = IGNORED | (set() if speaks else {"audio", "speaker", *SPEECH_OPTIONS} - {"seed"})
    if body.max_completion_tokens not in (None, body.max_tokens):
        names.add("max_tokens")
    ignored = ignored_fields({name: raw[name] for name in raw if name in names})
    return ignored + (body.stream_options or StreamOptions()).ignored


def _ignored_in_messages(given: list[dict[str, Any]], read: list[dict[str, Any]]) -> list[str]:
    """Returns the paths of ignored message fields. `read` is `given` with transcripts for spoken turns."""
    ignored, room = [], MAX_PARTS  # more parts are refused later
    for index, message in enumerate(given):
        content, place = message.get("content"), f"messages[{index}].content"
        if isinstance(content, str) and content and content != read[index]["content"]:
            ignored.append(place)
        parts = content[:room] if isinstance(content, list) else []
        room -= len(parts)
        for at, part in enumerate(parts):
            if isinstance(part, dict) and (hints := {name: part[name] for name in _HINTS if name in part}):
                ignored += ignored_fields(hints, f"{place}[{at}]")
    return ignored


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
    if {given, body.use_audio_in_video} >= {True, False}:
        problem = "use_audio_in_video differs from the one in mm_processor_kwargs. Give only one."
        raise HttpError(400, "invalid_option", problem, "use_audio_in_video")
    return body.use_audio_in_video if given is None else given


async def _message(message: dict[str, Any], index: int, turns: SpokenTurns) -> dict[str, Any]:
    place = f"messages[{index}]"
    if message.get("function_call"):
        problem = f"{place} has a function_call, which is not supported. Use tool_calls."
        raise HttpError(400, "unsupported_option", problem, place)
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
