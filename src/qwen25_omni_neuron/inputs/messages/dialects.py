"""Rewrites the content parts of OpenAI, DashScope, vLLM and transformers in Qwen's form."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.refusals import malformed
from qwen25_omni_neuron.validation import brief

# Each of Qwen's types, and its other names. Any of them may be the type or the key of the value.
SPELLINGS = {
    "text": ("input_text", "output_text", "refusal"),
    "image": ("image_url", "input_image", "image_pil"),
    "audio": ("audio_url", "input_audio"),
    "video": ("video_url",),
    "image_embeds": (),
    "audio_embeds": (),
    "video_embeds": (),
}
_KINDS = {name: kind for kind, others in SPELLINGS.items() for name in (kind, *others)}
# None of these changes a reply.
_HINTS = ("uuid", "cache_control", "prompt_cache_breakpoint", "annotations", "logprobs")
_DETAILS = {"auto": None, "high": None, "original": None, "low": 512 * 512}  # as max_pixels
_JPEG_FRAMES = "data:video/jpeg;base64,"  # vLLM's list of frames, with commas between them


def unpack(part: Mapping[Any, Any], place: str) -> tuple[str, Any, dict[str, Any]]:
    """Returns a part's type as Qwen names it, its value and its options."""
    fields = {key: value for key, value in _given(part).items() if key not in _HINTS}
    named = fields.pop("type", None) or next((key for key in fields if key in _KINDS), None)
    if not isinstance(named, str) or named not in _KINDS:
        raise malformed(f"{place} has the type {brief(named)}. Use one of: {', '.join(SPELLINGS)}.")
    kind = _KINDS[named]
    keys = (kind, *SPELLINGS[kind], *(() if kind == "text" else ("url", "path")))
    key = _only_key(fields, keys, place, repr("text" if kind == "text" else named))
    value = fields.pop(key)
    if kind == "audio" and isinstance(value, Mapping) and value.get("array") is not None:
        value = _samples(_given(value), fields, f"{place}.{key}")
    elif kind in ("image", "audio", "video") and isinstance(value, Mapping):
        value = _unwrap(_given(value), fields, f"{place}.{key}")
    if kind == "image":
        _apply_detail(fields, place)
    if kind == "video" and isinstance(value, str) and value[: len(_JPEG_FRAMES)].lower() == _JPEG_FRAMES:
        value = _jpeg_frames(value, place)
    return kind, value, fields


def _given(fields: Mapping[Any, Any]) -> dict[Any, Any]:
    """Drops the keys set to None, as data sets give every part every key."""
    return {key: value for key, value in fields.items() if value is not None}


def _only_key(fields: dict[str, Any], keys: tuple[str, ...], place: str, wanted: str) -> str:
    found = [key for key in keys if key in fields]
    if not found:
        raise malformed(f"{place} needs a value under {wanted}.")
    if len(found) > 1:
        raise malformed(f"{place} has both {found[0]!r} and {found[1]!r}. Remove one.")
    return found[0]


def _unwrap(inner: dict[str, Any], options: dict[str, Any], place: str) -> Any:
    """The source under url, data, bytes or path. The keys beside it join `options`."""
    if media := next((key for key in ("audio", "image", "video") if key in inner), None):
        raise malformed(f"{place} looks like a whole row of a data set. Give row[{media!r}].")
    if "bytes" in inner:
        inner.pop("path", None)  # a data set's row names the file that its bytes came from
    key = _only_key(inner, ("url", "data", "bytes", "path"), place, "'url' or 'data'")
    source = inner.pop(key)
    if inner.pop("format", None) in ("pcm", "pcm16"):  # otherwise the content tells the format
        raise malformed(f"{place} is raw PCM, which does not state its rate. Send it as WAV.")
    _join(inner, options, place)
    is_base64 = key == "data" and isinstance(source, str) and not re.match(r"[A-Za-z]{1,16}:", source)
    return f"data:;base64,{source}" if is_base64 else source


def _samples(inner: dict[str, Any], options: dict[str, Any], place: str) -> Any:
    """The samples in a data set's {"array": ..., "sampling_rate": ...}. The rate joins `options`."""
    samples = inner.pop("array")
    inner.pop("path", None)  # where the samples came from
    if "sampling_rate" in inner:
        _join({"sample_rate": inner.pop("sampling_rate")}, options, place)
    _join(inner, options, place)
    if not isinstance(samples, list | tuple):
        return samples
    try:
        return np.array(samples, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise malformed(f"{place}.array must be a list of numbers, or one for each channel.") from error


def _join(inner: dict[str, Any], options: dict[str, Any], place: str) -> None:
    if twice := [name for name in inner if name in options]:
        raise malformed(f"{twice[0]} is given both in {place} and beside it. Remove one.")
    options |= inner


def _jpeg_frames(url: str, place: str) -> str | list[str]:
    """A URL for each frame. With no comma between frames, the data is one file of motion JPEG."""
    if (count := url.count(",")) > limits.MAX_FRAMES:
        cause = f"The video at {place} has {count:,} frames"
        raise InputError(f"{cause}. Give at most {limits.MAX_FRAMES:,}.", code="limit_exceeded")
    return url if count == 1 else [f"data:image/jpeg;base64,{frame}" for frame in url.split(",")[1:]]


def _apply_detail(options: dict[str, Any], place: str) -> None:
    detail = options.pop("detail", "auto")
    if not isinstance(detail, str) or detail not in _DETAILS:
        raise malformed(f"detail at {place} is {brief(detail)}. Use one of: {', '.join(_DETAILS)}.")
    if _DETAILS[detail]:
        options.setdefault("max_pixels", _DETAILS[detail])
