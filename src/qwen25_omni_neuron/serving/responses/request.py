"""The body of a request for a response, and its translation into a chat request."""

import asyncio
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from qwen25_omni_neuron.engine.options import OPTIONS, SPEECH_OPTIONS
from qwen25_omni_neuron.errors import OmniError
from qwen25_omni_neuron.serving.chat.ignored import ignored_fields, ignored_warnings
from qwen25_omni_neuron.serving.chat.request import ChatRequest, ProcessorOptions, parse_chat
from qwen25_omni_neuron.serving.http.bodies import (
    IGNORED,
    check_neutral,
    checked_body,
    option_field,
    option_fields,
)
from qwen25_omni_neuron.serving.http.errors import HttpError, unsupported
from qwen25_omni_neuron.serving.responses.input import InputMessages, Json
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.validation import brief, check_choice

LOGPROBS = "message.output_text.logprobs"
_STATELESS = "It stores nothing, so send the earlier turns in `input`"
_CURES = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "background": "It stores nothing, so wait for the response or stream it",
    "prompt": "It stores nothing, so send the prompt's text as `instructions`",
    "messages": "Use input",
    "response_format": "Use text.format",
    "logprobs": f"Add {LOGPROBS!r} to `include`",
    **dict.fromkeys(
        ("max_tokens", "max_completion_tokens", "max_new_tokens", "max_length"), "Use max_output_tokens"
    ),
    **dict.fromkeys(
        ("modalities", "audio", "voice", "speaker", "return_audio"), "For speech, use /v1/chat/completions"
    ),
}
_OWN_SHAPE = {"max_new_tokens", "response_format", "tools", "tool_choice", "logprobs"}
_SAME_NAME = [
    name for name in OPTIONS if name not in _OWN_SHAPE and (name == "seed" or name not in SPEECH_OPTIONS)
]
_OptionFields: Any = option_fields(_SAME_NAME)
# How an error about a chat request names a place, and what the other names in it are called here.
_PLACE = re.compile(r"messages\[\d+\](\.tool_calls\[\d+\]|\.content)?")
_NAMES = {"response_format": "text.format", "max_tokens": "max_output_tokens"}


class _Format(BaseModel):
    model_config = ConfigDict(strict=True)

    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    json_schema: Json | None = Field(None, alias="schema")
    description: str | None = None
    strict: bool | None = None

    def as_json(self) -> Json:
        if self.type != "json_schema":
            return {"type": self.type}
        if self.json_schema is None:
            problem = "text.format needs a `schema`. For any JSON object, use the type json_object."
            raise HttpError(400, "invalid_option", problem, "text.format.schema")
        return self.model_dump(exclude={"json_schema"}, exclude_none=True) | {"schema": self.json_schema}


class _Text(BaseModel):
    format: _Format | None = None
    verbosity: str | None = None


class _Reasoning(BaseModel):
    effort: str | None = None


class _Tool(BaseModel):
    model_config = ConfigDict(strict=True)

    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    allowed_callers: list[str] | None = None


class ResponsesBody(_OptionFields):
    """The fields of a request for a response."""

    model_config = ConfigDict(strict=True)

    input: str | list[Json]
    instructions: str | None = None
    model: str | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    max_output_tokens: int | None = option_field("max_new_tokens", ge=1)
    text: _Text | None = None
    tools: list[_Tool] | None = None
    tool_choice: str | Json | None = None
    include: list[str] | None = Field(None, description=f"Only {LOGPROBS} adds anything.")
    reasoning: _Reasoning | None = None
    metadata: dict[str, str] | None = None
    mm_processor_kwargs: ProcessorOptions | None = None


@dataclass(frozen=True)
class Wording:
    """Rewrites chat's field names and paths, in errors and warnings, to those of the Responses request."""

    places: Mapping[str, str]

    def __call__(self, text: str) -> str:
        text = _PLACE.sub(lambda place: self.places.get(place[0], place[0]), text)
        for chat_name, name in _NAMES.items():
            text = re.sub(rf"\b{chat_name}\b", name, text)
        return text

    @contextmanager
    def of_errors(self) -> Iterator[None]:
        """Rewrites an error that is raised inside."""
        try:
            yield
        except OmniError as error:
            error.args = (self(str(error)),)
            error.option = "input" if error.option == "messages" else error.option and self(error.option)
            raise


@dataclass(frozen=True)
class ResponsesRequest:
    """A checked request for a response."""

    chat: ChatRequest
    settings: Json  # those that the response repeats
    wording: Wording
    warnings: list[str]


async def parse_responses(raw: Any, service: Service) -> ResponsesRequest:
    """Checks a body, and translates it into the equivalent chat request."""
    body = await asyncio.to_thread(checked_body, ResponsesBody, raw, "input", _CURES)
    text = body.text or _Text()
    check_neutral("text.verbosity", text.verbosity, ["medium"])
    check_neutral("reasoning.effort", body.reasoning and body.reasoning.effort, ["none"])
    conversation = await asyncio.to_thread(InputMessages, body.instructions, body.input)
    text_format = (text.format or _Format.model_validate({"type": "text"})).as_json()
    chat_body = {name: raw.get(name) for name in (*_SAME_NAME, "model", "stream", "mm_processor_kwargs")} | {
        "messages": conversation.messages,
        "max_tokens": body.max_output_tokens,
        "response_format": _nested(text_format, "json_schema"),
        "tools": await asyncio.to_thread(_chat_tools, body.tools or []),
        "tool_choice": _chat_tool_choice(body.tool_choice),
        "logprobs": LOGPROBS in (body.include or ()) or bool(body.top_logprobs),
    }
    wording = Wording(conversation.places)
    with wording.of_errors():
        chat = await parse_chat(chat_body, service)
    settings = {
        "instructions": body.instructions,
        "max_output_tokens": chat.options.max_new_tokens,
        "temperature": chat.options.temperature,
        "top_p": chat.options.top_p,
        "text": {"format": text_format},
        "tools": [dict(tool) for tool in body.tools or []],
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "metadata": body.metadata or {},
    }
    ignored = await asyncio.to_thread(_ignored_options, raw)
    ignored += [*conversation.ignored, *map(wording, chat.ignored)]
    return ResponsesRequest(chat, settings, wording, ignored_warnings(ignored))


def _ignored_options(raw: Json) -> list[str]:
    """Returns the paths of the ignored fields in a body that has been checked."""
    ignored = ignored_fields({name: raw[name] for name in raw if name in IGNORED}, used=["metadata"])
    ignored += [f"include[{at}]" for at, name in enumerate(raw.get("include") or ()) if name != LOGPROBS]
    objects = [("text", _Text.model_fields), ("reasoning", _Reasoning.model_fields), ("stream_options", {})]
    for name, used in objects:
        ignored += ignored_fields(raw.get(name) or {}, name, used)
    if (raw.get("reasoning") or {}).get("summary") == "auto":  # here "auto" asks for a summary
        ignored.append("reasoning.summary")
    for index, tool in enumerate(raw.get("tools") or ()):
        ignored += ignored_fields(tool, f"tools[{index}]", _Tool.model_fields)
    return ignored


def _nested(flat: Json, kind: str) -> Json:
    """Nests the fields of a function or a schema under the name of its type, as chat expects."""
    if flat["type"] != kind:
        return flat
    return {"type": kind, kind: {key: flat[key] for key in flat if key != "type" and flat[key] is not None}}


def _chat_tools(tools: list[_Tool]) -> list[Json]:
    for index, tool in enumerate(tools):
        _check_function(dict(tool), f"tools[{index}]")
        if tool.allowed_callers is not None and "direct" not in tool.allowed_callers:
            cure = "Only the model calls tools here, so add 'direct' or leave the tool out"
            raise unsupported(f"tools[{index}].allowed_callers", cure)
    return [_nested(dict(tool), "function") for tool in tools]


def _chat_tool_choice(choice: str | Json | None) -> str | Json | None:
    if not isinstance(choice, dict):
        check_choice("tool_choice", "auto" if choice is None else choice, ("auto", "none", "required"))
        return choice
    _check_function(choice, "tool_choice")
    return _nested(choice, "function")


def _check_function(fields: Json, place: str) -> None:
    if (kind := fields.get("type")) != "function":
        problem = f"{place} has the type {brief(kind)}, which this server does not support"
        raise HttpError(400, "unsupported_option", f"{problem}. Use a `function` that you run.", place)
    if not isinstance(fields.get("name"), str):
        problem = f"{place} needs the function's `name` beside its `type`."
        raise HttpError(400, "invalid_option", problem, f"{place}.name")
