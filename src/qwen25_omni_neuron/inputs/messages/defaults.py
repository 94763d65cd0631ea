"""Gives a conversation's images and videos the options that a request sets for all of them."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem, items_of, parse_messages


def with_defaults(
    messages: list[dict[str, Any]],
    *,
    min_pixels: float | None = None,
    max_pixels: float | None = None,
    fps: Sequence[float] = (),
) -> list[dict[str, Any]]:
    """Returns the messages with these options added. `fps` has one rate, or one for each video.

    An item's own options win, also over a default that would contradict them.
    """
    if min_pixels and max_pixels and min_pixels > max_pixels:
        problem = "min_pixels is above max_pixels. Lower it."
        raise InputError(problem, code="invalid_option", option="min_pixels")
    parsed = parse_messages(messages)
    items = [item for item in items_of(parsed) if not item.embedded and item.modality != "audio"]
    videos = [item for item in items if item.modality == "video"]
    if videos and len(fps) not in (0, 1, len(videos)):
        problem = f"fps has {len(fps):,} rates for {len(videos):,} videos. Give one, or one for each video."
        raise InputError(problem, code="invalid_option", option="fps")
    added: dict[str | MediaItem, dict[str, float]] = {
        item: _sizes(item, min_pixels, max_pixels) for item in items
    }
    for video, rate in zip(videos, cycle(fps)):
        added[video] |= _rate(video, rate)
    completed = []
    for message, checked in zip(messages, parsed, strict=True):
        if not isinstance(message.get("content"), list | tuple):
            completed.append(message)
            continue
        parts = zip(message["content"], checked.parts, strict=False)  # a refusal may follow the content
        completed.append({**message, "content": [{**part, **added.get(item, {})} for part, item in parts]})
    return completed


def _sizes(item: MediaItem, least: float | None, most: float | None) -> dict[str, float]:
    own, sizes = item.options, {}
    if least and "min_pixels" not in own and least <= own.get("max_pixels", math.inf):
        sizes["min_pixels"] = least
    if most and "max_pixels" not in own:
        sizes["max_pixels"] = max(most, own.get("min_pixels", 0))
    return {} if "resized_height" in own else sizes


def _rate(video: MediaItem, rate: float) -> dict[str, float]:
    if not video.options.keys().isdisjoint(("fps", "sample_fps", "nframes")):
        return {}
    return {"sample_fps" if isinstance(video.source, list | tuple) else "fps": rate}
