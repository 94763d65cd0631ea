"""The body of a chat completion, in OpenAI's, DashScope's and vLLM's spellings."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from qwen25_omni_neuron.engine.options import OPTIONS, Options
from qwen25_omni_neuron.serving.chat.audio_formats import FORMATS
from qwen25_omni_neuron.serving.chat.turns import SpokenTurns
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.validation import check_choice

DEFAULT_VOICE = "Chelsie"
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


class VoiceId(_Strict):
    id: str


class AudioOptions(_Strict):
    voice: str | VoiceId | None = None
    format: str = "wav"


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ProcessorOptions(_Strict):
    use_audio_in_video: bool | list[bool] | None = None


class ChatBody(_Strict):
    model_config = ConfigDict(extra="allow", strict=True)

    messages: list[dict[str, Any]] = Field(min_length=1)
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    modalities: list[Literal["text", "audio"]] | None = None
    audio: AudioOptions | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    # Beyond OpenAI's:
    top_k: int | None = None
    repetition_penalty: float | None = None
    max_speech_tokens: int | None = None
    speech_temperature: float | None = None
    speech_quality: str | None = None
    use_audio_in_video: bool | None = None
    mm_processor_kwargs: ProcessorOptions | None = None
    voice: str | None = None
    speaker: str | None = None


@dataclass(frozen=True)
class ChatRequest:
    model: str | None
    messages: list[dict[str, Any]]
    options: Options
    audio_format: str
    stream: bool
    include_usage: bool


async def parse_chat(raw: Any, turns: SpokenTurns) -> ChatRequest:
    body = _validated(raw)
    audio = body.audio or AudioOptions()
    check_choice("audio format", audio.format, FORMATS, code="unknown_format")
    same_name = set(OPTIONS) & set(ChatBody.model_fields)
    options = body.model_dump(include=same_name) | {
        "voice": _voice(body),
        "max_new_tokens": body.max_completion_tokens or body.max_tokens,
        "top_k": 0 if body.top_k == -1 else body.top_k,  # vLLM's way to turn it off
        "use_audio_in_video": _uses_sound(body),
    }
    return ChatRequest(
        model=body.model,
        messages=[await _message(message, index, turns) for index, message in enumerate(body.messages)],
        options=Options(**options),
        audio_format=audio.format,
        stream=bool(body.stream),
        include_usage=bool(body.stream_options and body.stream_options.include_usage),
    )


def _validated(raw: Any) -> ChatBody:
    if not isinstance(raw, dict):
        raise HttpError(400, "invalid_option", "The body must be a JSON object with `messages`.")
    try:
        body = ChatBody.model_validate(raw)
    except ValidationError as error:
        first = error.errors()[0]
        # After a field that has several types, pydantic names the first that it tried.
        param = ".".join(str(key) for key in first["loc"] if key not in ("str", "bool"))[:100] or None
        raise HttpError(400, "invalid_option", f"{param or 'The body'}: {first['msg']}.", param) from None
    for name, value in (body.model_extra or {}).items():
        if value is not None and name not in IGNORED and value not in NEUTRAL.get(name, []):
            only = f", or set it to {json.dumps(NEUTRAL[name][0])}" if name in NEUTRAL else ""
            raise _unsupported(
                f"This server does not support {name[:100]!r}. Leave it out{only}.", name[:100]
            )
    return body


def _voice(body: ChatBody) -> str | None:
    named = [body.audio.voice if body.audio else None, body.voice, body.speaker]
    voice = next((each for each in named if each is not None), None)
    speaks = "audio" in body.modalities if body.modalities is not None else bool(body.audio or voice)
    if not speaks:
        return None
    return DEFAULT_VOICE if voice is None else voice if isinstance(voice, str) else voice.id


def _uses_sound(body: ChatBody) -> bool | None:
    given = body.mm_processor_kwargs.use_audio_in_video if body.mm_processor_kwargs else None
    if isinstance(given, list):
        if len(set(given)) > 1:
            raise _unsupported("use_audio_in_video must be the same for all videos.", "mm_processor_kwargs")
        given = any(given)
    return body.use_audio_in_video if given is None else given


async def _message(message: dict[str, Any], index: int, turns: SpokenTurns) -> dict[str, Any]:
    place = f"messages[{index}]"
    if message.get("tool_calls") or message.get("function_call"):
        raise _unsupported(f"{place} calls a tool, which this server does not support.", place)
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


def _unsupported(message: str, param: str) -> HttpError:
    return HttpError(400, "unsupported_option", message, param)
