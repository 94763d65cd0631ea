"""Checks the caller's messages, and turns them into `Message` and `MediaItem` objects."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.access import Access
from qwen25_omni_neuron.inputs.messages.dialects import unpack
from qwen25_omni_neuron.inputs.messages.tool_calls import PastCall, parse_call_id, parse_tool_calls
from qwen25_omni_neuron.inputs.messages.types import AudioOptions, ImageOptions, VideoOptions
from qwen25_omni_neuron.inputs.refusals import malformed
from qwen25_omni_neuron.inputs.types import Modality
from qwen25_omni_neuron.validation import brief

ROLES = {"system": "system", "user": "user", "assistant": "assistant", "tool": "tool", "developer": "system"}
OPTIONS = {
    "image": tuple(ImageOptions.__annotations__),
    "audio": tuple(AudioOptions.__annotations__),
    "video": tuple(VideoOptions.__annotations__),
}
MAX_OPTION = 1e12
MAX_PARTS = 100_000
MAX_CHARACTERS = 2**22  # the largest context, filled with the longest token
_CONTENT_ELSEWHERE = ("images", "audio")  # keys of other APIs' messages


@dataclass(frozen=True, eq=False)
class MediaItem:
    """An image, a clip or a video, not yet read."""

    modality: Modality
    source: Any
    options: Mapping[str, float]
    place: str  # such as "messages[0].content[1]"
    access: Access = field(default_factory=Access)
    embedded: bool = False  # the source is the encoder's output

    @property
    def name(self) -> str:
        """What errors and warnings call it."""
        kind = f"{self.modality} embedding" if self.embedded else self.modality
        text = str(self.source) if isinstance(self.source, str | os.PathLike) else None
        if text is None or text.lstrip()[:5].lower() == "data:":
            return f"{kind} at {self.place}"
        return f"{kind} {_without_secrets(text)[:200]!r}"


@dataclass(frozen=True)
class Message:
    """One checked turn of a conversation."""

    role: str
    parts: tuple[str | MediaItem, ...]
    calls: tuple[PastCall, ...] = ()  # an assistant's
    call_id: str | None = None  # the call that a tool's result answers
    speaker: str = ""  # OpenAI's `name`

    @property
    def text(self) -> str:
        """Its text, without the media."""
        return "".join(part for part in self.parts if isinstance(part, str))


def parse_messages(messages: Any, access: Access | None = None) -> list[Message]:
    """Checks a conversation's form and size. It reads no media."""
    if not isinstance(messages, list | tuple) or not messages:
        raise malformed("messages must be a non-empty list such as [{'role': 'user', 'content': 'Hello'}].")
    _check_limit(len(messages), limits.MAX_MESSAGES, "messages")
    _check_limit(_count_listed(messages, "content"), MAX_PARTS, "parts")
    _check_limit(_count_listed(messages, "tool_calls"), limits.MAX_TOOL_CALLS, "tool calls")
    parsed = [_message(message, f"messages[{index}]", access) for index, message in enumerate(messages)]
    _check_limit(len(items_of(parsed)), limits.MAX_ITEMS, "images, clips and videos")
    texts = [part for message in parsed for part in message.parts if isinstance(part, str)]
    texts += [call.arguments for message in parsed for call in message.calls]
    texts += [message.speaker for message in parsed]
    _check_limit(sum(map(len, texts)), MAX_CHARACTERS, "characters of text")
    return parsed


def items_of(messages: list[Message]) -> list[MediaItem]:
    """Lists a conversation's images, clips and videos, in order."""
    return [part for message in messages for part in message.parts if isinstance(part, MediaItem)]


def parse_part(part: Any, place: str, access: Access | None = None) -> str | MediaItem:
    """Checks one content part, and returns its text or its item. Errors call it `place`."""
    if not isinstance(part, Mapping):
        examples = "{'type': 'text', 'text': 'Hello'} or {'type': 'image', 'image': 'duck.jpg'}"
        raise malformed(f"{place} must be a dict such as {examples}.")
    if part.keys() == {"type", "text"} and isinstance(part["text"], str) and part["type"] == "text":
        return check_text(part["text"], place)  # the usual form, of which there may be MAX_PARTS
    kind, source, options = unpack(part, place)
    for key, value in options.items():
        _check_option(kind, key, value, place)
    if kind == "text":
        return check_text(source, place)
    modality: Any = kind.removesuffix("_embeds")
    return MediaItem(modality, source, options, place, access or Access(), embedded=modality != kind)


def _message(message: Any, place: str, access: Access | None) -> Message:
    if not isinstance(message, Mapping):
        raise malformed(f"{place} must be a dict with 'role' and 'content', not {type(message).__name__}.")
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in ROLES:
        raise malformed(f"{place} has the role {brief(role)}. Use system, user, assistant or tool.")
    for key in _CONTENT_ELSEWHERE:
        if _has(message, key):
            raise malformed(f"{place} has {key!r}, which the model would not see. Move it into 'content'.")
    calls = _calls(message, place)
    call_id = parse_call_id(message.get("tool_call_id"), f"{place}.tool_call_id") if role == "tool" else None
    refusal = (check_text(message["refusal"], f"{place}.refusal"),) if _has(message, "refusal") else ()
    if content is None and (calls or refusal or role == "tool"):
        content = ""
    # A result's name is its function's, which its call already gives.
    speaker = check_text(message["name"], f"{place}.name") if _has(message, "name") and role != "tool" else ""
    return Message(ROLES[role], _parts(content, place, access) + refusal, calls, call_id, speaker)


def _has(message: Mapping[Any, Any], key: str) -> bool:
    value = message.get(key)
    return value is not None and not (isinstance(value, list) and not value)


def _calls(message: Mapping[Any, Any], place: str) -> tuple[PastCall, ...]:
    if _has(message, "function_call"):
        raise malformed(f"{place} has 'function_call', which is OpenAI's older form. Use 'tool_calls'.")
    if not _has(message, "tool_calls"):
        return ()
    if message["role"] != "assistant":
        raise malformed(f"{place} has 'tool_calls'. Move them to a message with the role assistant.")
    calls = parse_tool_calls(message["tool_calls"], f"{place}.tool_calls")
    for index, call in enumerate(calls):
        check_text(call.arguments, f"{place}.tool_calls[{index}]")
    return calls


def _parts(content: Any, place: str, access: Access | None) -> tuple[str | MediaItem, ...]:
    if isinstance(content, str):
        return (check_text(content, place),)
    if not isinstance(content, list | tuple):
        raise malformed(f"{place} needs a 'content' that is a string or a list of items.")
    return tuple(parse_part(part, f"{place}.content[{index}]", access) for index, part in enumerate(content))


def _check_option(kind: str, key: Any, value: Any, place: str) -> None:
    if key not in OPTIONS.get(kind, ()):
        known = ", ".join(OPTIONS.get(kind, ())) or "no options"
        raise malformed(f"{place} has the key {brief(key)}, but {kind} items take {known}. Remove it.")
    is_start = key.endswith("_start")
    number: Any = value if isinstance(value, Real) and not isinstance(value, bool) else -1
    if not (0 < number <= MAX_OPTION or (is_start and number == 0)):
        wanted = "a number of seconds, from 0" if is_start else "a positive number"
        raise malformed(f"{key} at {place} must be {wanted}, not {brief(value)}.")


def _count_listed(messages: Sequence[Any], key: str) -> int:
    values = (message.get(key) for message in messages if isinstance(message, Mapping))
    return sum(len(value) for value in values if isinstance(value, list | tuple))


def _check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        cause = f"The conversation has {count:,} {what}, and the limit is {limit:,}"
        raise InputError(f"{cause}. Split it.", code="limit_exceeded")


def check_text(text: Any, place: str) -> str:
    """Returns a string of valid Unicode, and refuses anything else."""
    if not isinstance(text, str):
        raise malformed(f"The text at {place} must be a string, not {type(text).__name__}.")
    try:
        text[:MAX_CHARACTERS].encode()  # a longer one is refused for its length
    except UnicodeEncodeError as error:
        cause = f"The text at {place} is not valid Unicode at character {error.start}"
        raise malformed(f"{cause}. Save it as UTF-8.") from error
    return text


def _without_secrets(text: str) -> str:
    """Strips a URL's password and its query, which may be a signature, for messages and logs."""
    url = re.match(r"\s*([A-Za-z][A-Za-z0-9+.-]*://)(?:[^/?]*@)?([^?#]*)", text)
    return url[1] + url[2] if url else text
