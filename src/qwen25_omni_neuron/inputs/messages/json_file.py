"""Reads a conversation from a JSON file."""

import json
from collections import Counter
from typing import Any, BinaryIO

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.limits import MAX_MESSAGES_BYTES, MAX_NESTING
from qwen25_omni_neuron.inputs.refusals import malformed


def read_messages(file: BinaryIO, name: str) -> Any:
    """Returns the file's list of messages, which may be bare or under the key "messages"."""
    data = file.read(MAX_MESSAGES_BYTES + 1)
    if len(data) > MAX_MESSAGES_BYTES:
        cause = f"{name} is larger than {MAX_MESSAGES_BYTES >> 20} MiB"
        raise InputError(f"{cause}. Give its media as paths.", code="limit_exceeded")
    value = _parse_json(data, name)
    if not isinstance(value, dict) or "messages" not in value:
        return value
    if others := [key for key in value if key != "messages"]:
        raise malformed(
            f"{name} has {others[0][:50]!r} beside 'messages'. Remove it, and give options as flags."
        )
    return value["messages"]


def _parse_json(data: bytes, name: str) -> Any:
    """Parses UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        value = json.loads(data, object_pairs_hook=lambda pairs: _unique(pairs, name))
    except InputError:
        raise
    except RecursionError as error:
        raise _too_deep(name) from error
    except UnicodeDecodeError as error:
        raise malformed(f"{name} is not valid Unicode at byte {error.start:,}. Save it as UTF-8.") from error
    except ValueError as error:
        raise malformed(f"{name} is not valid JSON ({error}). Correct it there.") from error
    if is_too_deep(value):
        raise _too_deep(name)
    return value


def _unique(pairs: list[tuple[str, Any]], name: str) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise malformed(f"{name} has the key {key[:50]!r} twice in one object. Remove one.")
    return fields


def is_too_deep(value: Any) -> bool:
    """Whether parsed JSON has more than `MAX_NESTING` levels."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


def _too_deep(name: str) -> InputError:
    cause = f"{name} is nested more than {MAX_NESTING} levels deep"
    return InputError(f"{cause}. Give a plain list of messages.", code="limit_exceeded")
