"""Checks a conversation in Qwen's form and turns it into records."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.types import Modality

ROLES = ("system", "user", "assistant")
OPTIONS: dict[str, tuple[str, ...]] = {
    "text": (),
    "image": ("max_pixels",),
    "audio": (),
    "video": ("max_pixels", "fps", "max_frames", "sample_fps"),
}


@dataclass(frozen=True, eq=False)
class Item:
    """An image, a clip or a video, not yet read."""

    modality: Modality
    source: Any
    options: Mapping[str, float]
    place: str  # such as "messages[0].content[1]"

    @property
    def name(self) -> str:
        """What errors and warnings call it."""
        if isinstance(self.source, str | os.PathLike):
            return f"{self.modality} {str(self.source)[:200]!r}"
        return f"{self.modality} at {self.place}"


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | Item, ...]

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


def parse_messages(messages: Any) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise _malformed("messages must be a list such as [{'role': 'user', 'content': 'Hello'}].")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _message(message: Any, place: str) -> Message:
    if not isinstance(message, Mapping):
        raise _malformed(f"{place} must be a dict with 'role' and 'content', not {type(message).__name__}.")
    role, content = message.get("role"), message.get("content")
    if role not in ROLES:
        raise _malformed(f"{place} has the role {role!r}. Use one of: {', '.join(ROLES)}.")
    if isinstance(content, str):
        return Message(role, (_text(content, place),))
    if not isinstance(content, list | tuple):
        raise _malformed(f"{place} needs a 'content' that is a string or a list of items.")
    return Message(role, tuple(_part(part, f"{place}.content[{i}]") for i, part in enumerate(content)))


def _part(part: Any, place: str) -> str | Item:
    if not isinstance(part, Mapping):
        raise _malformed(f"{place} must be a dict such as {{'type': 'text', 'text': 'Hello'}}.")
    kind: Any = part.get("type")
    if not isinstance(kind, str) or kind not in OPTIONS:
        raise _malformed(f"{place} has the type {kind!r}. Use one of: {', '.join(OPTIONS)}.")
    # Tables of examples give every item every key, with None where it does not apply.
    options = {key: value for key, value in part.items() if key != "type" and value is not None}
    if kind not in options:
        raise _malformed(f"{place} has the type {kind!r}, so it needs a value under {kind!r}.")
    source = options.pop(kind)
    for key, value in options.items():
        _check_option(kind, key, value, place)
    return _text(source, place) if kind == "text" else Item(part["type"], source, options, place)


def _check_option(kind: str, key: str, value: Any, place: str) -> None:
    if key not in OPTIONS[kind]:
        known = ", ".join(OPTIONS[kind]) or "no options"
        raise _malformed(f"{place} has the key {key!r}, but {kind} items take {known}. Remove it.")
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise _malformed(f"{key} at {place} must be a positive number, not {value!r}.")


def _text(text: Any, place: str) -> str:
    if not isinstance(text, str):
        raise _malformed(f"The text at {place} must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise _malformed(
            f"The text at {place} is not valid Unicode at character {error.start}. Save it as UTF-8."
        ) from error
    return text


def _malformed(message: str) -> InputError:
    return InputError(message, code="invalid_message")
