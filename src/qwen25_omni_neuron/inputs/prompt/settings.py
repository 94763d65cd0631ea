"""Reads the small files that say how a checkpoint wants its inputs."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qwen25_omni_neuron.errors import InputError


@dataclass(frozen=True)
class PictureSettings:
    """What a checkpoint saved for its image processor, or for its video processor."""

    min_pixels: float
    max_pixels: float
    normalization: dict[str, Any]  # image_mean and image_std, where they are given


def read_picture_settings(folder: Path) -> tuple[PictureSettings, PictureSettings | None]:
    """The settings for images, and those for videos if transformers 5 saved any."""
    path = folder / "processor_config.json"
    nested = read_json(path)
    # transformers 4 overrides a saved size for videos, so its video_preprocessor_config.json is not read.
    videos = _picture_settings(nested["video_processor"], path) if "video_processor" in nested else None
    if "image_processor" in nested:
        return _picture_settings(nested["image_processor"], path), videos
    path = folder / "preprocessor_config.json"
    return _picture_settings(read_json(path), path), videos


def _picture_settings(saved: Any, path: Path) -> PictureSettings:
    if not isinstance(saved, dict) or not isinstance(size := saved.get("size") or {}, dict):
        raise wrong_checkpoint(f"{path} has a processor or a size that is not a JSON object")
    # As in transformers, min_pixels and max_pixels win over size. The defaults are Qwen's.
    least = saved.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels") or 3136
    most = saved.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels") or 12_845_056
    if not all(type(limit) in (int, float) and 0 < limit < math.inf for limit in (least, most)):
        raise wrong_checkpoint(f"{path} limits pixels to {least!r} and {most!r}, not to positive numbers")
    return PictureSettings(
        least, most, {key: saved[key] for key in ("image_mean", "image_std") if key in saved}
    )


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one where there is no such file."""
    try:
        contents = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise wrong_checkpoint(f"{path} cannot be read ({error})") from error
    if not isinstance(contents, dict):
        raise wrong_checkpoint(f"{path} does not hold a JSON object")
    return contents


def wrong_checkpoint(cause: str) -> InputError:
    return InputError(f"{cause}. Copy it from the original checkpoint.", code="wrong_checkpoint")
