"""What a result was made from: its request, the local files that this names, and the model."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypedDict

from qwen25_omni_neuron.checkpoint.digests import file_digest, json_digest
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.errors import OmniError
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem, parse_part
from qwen25_omni_neuron.inputs.sources.opening import path_in
from qwen25_omni_neuron.serving.config import SAMPLING_DEFAULTS, SPEECH_DEFAULTS, ServerConfig
from qwen25_omni_neuron.serving.responses.input import InputMessages, Json

_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_ORDERED = ("tools", "response_format", "text")  # the order of a schema's keys shapes the reply
_NOT_LOCAL = re.compile(r"data:|https?://", re.IGNORECASE)


class Fingerprint(TypedDict):
    """The hashes stored with each result. Changing how they are computed makes every line run again."""

    request: str
    model: str
    files: list[str | None]  # None for one that cannot be read


class Fingerprints:
    """Makes the fingerprints of requests for one model and one set of default flags."""

    def __init__(self, model: Model, config: ServerConfig) -> None:
        self._identity, self._config = cache(model.identity), config
        self._identity(speech=False)  # hash the weights once, before concurrent lines all need it

    def of(self, request: Json) -> Fingerprint:
        """The fingerprint of a line's request, which may be malformed. It reads the local files."""
        body = request["body"] if isinstance(request.get("body"), dict) else {}
        items, speaks = list(_items(body)), _speaks(body)
        asked = [
            request.get("method", "POST"),
            request.get("url"),
            json.dumps(body, sort_keys=True),
            [body.get(name) for name in _ORDERED],
            self._defaults(request.get("url"), body, items, speaks),
        ]
        return {
            "request": json_digest(asked),
            "model": self._identity(speech=speaks),
            "files": [_digest(item, source) for item in items for source in _local_sources(item)],
        }

    def _defaults(self, url: Any, body: Json, items: list[MediaItem], speaks: bool) -> Json:
        """Returns the server's default options that apply to this request, because it does not set them."""
        writes = url == "/v1/completions" or (url != "/v1/score" and ("messages" in body or "input" in body))
        applies = {
            "max_new_tokens": writes and all(body.get(name) is None for name in _TOKEN_LIMITS),
            "max_pixels": any(item.modality != "audio" and not item.embedded for item in items),
            **{name: speaks and body.get(name) is None for name in SPEECH_DEFAULTS},
            **{name: writes and body.get(name) is None for name in SAMPLING_DEFAULTS},
        }
        flags = {name: getattr(self._config, name) for name in applies if applies[name]}
        return {name: value for name, value in flags.items() if value is not None}


def _speaks(body: Json) -> bool:
    if isinstance(modalities := body.get("modalities"), list):
        return "audio" in modalities
    return any(body.get(name) is not None for name in ("audio", "voice", "speaker"))


def _items(body: Json) -> Iterator[MediaItem]:
    """The media of a body for any route. What is malformed is left for the route to refuse."""
    if source := body.get("file") or body.get("file_url"):
        yield MediaItem("audio", source, {}, "`file`")
    with suppress(OmniError, TypeError, AttributeError):
        messages = (
            InputMessages(None, body["input"]).messages if "input" in body else body.get("messages", ())
        )
        for content in (message.get("content") for message in messages):
            parts = (parse_part(part, "") for part in (content if isinstance(content, list) else ()))
            yield from (part for part in parts if isinstance(part, MediaItem))


def _local_sources(item: MediaItem) -> list[str]:
    sources: list[Any] = item.source if isinstance(item.source, list) else [item.source]  # a list of frames
    return [each for each in sources if isinstance(each, str) and not _NOT_LOCAL.match(each)]


def _digest(item: MediaItem, source: str) -> str | None:
    if source[:5].lower() == "file:":
        source = path_in(item, source)
    with suppress(OSError, ValueError, RuntimeError):
        if (path := Path(source).expanduser()).is_file():  # reading a pipe would empty it
            return file_digest(path)
    return None
