"""Patches and log-mel features, equal to those of transformers' processors."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import WhisperFeatureExtractor
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.inputs.audio.reading import SAMPLE_RATE
from qwen25_omni_neuron.inputs.image.patches import Patcher, resize
from qwen25_omni_neuron.inputs.image.reading import scaled_pixels
from qwen25_omni_neuron.inputs.image.sizes import Area, Scaling, Size
from qwen25_omni_neuron.inputs.prompt.tokenizer import read_json, wrong_checkpoint
from qwen25_omni_neuron.inputs.types import Pictures, Sound

HOP = 160  # samples between mel frames
SILENCE = 640  # the reference pads to 300 s, but no frame of the clip reaches further than this


class Features:
    """Turns decoded media into encoder inputs, with the settings that the checkpoint saved."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        path = folder / "processor_config.json"  # where transformers 5 saves both processors
        saved = read_json(path)
        # transformers 4 overrides a saved size for videos, so its video_preprocessor_config.json is not read.
        self.frame_area = _saved_area(saved["video_processor"], path) if "video_processor" in saved else None
        if "image_processor" not in saved:
            path = folder / "preprocessor_config.json"
            saved["image_processor"] = read_json(path)
        self.image_area = _saved_area(saved["image_processor"], path)
        images, videos = saved["image_processor"], saved.get("video_processor", saved["image_processor"])
        self.image_patcher = Patcher(config.vision, *_normalization(images))
        self.video_patcher = Patcher(config.vision, *_normalization(videos))
        self._mels = WhisperFeatureExtractor(config.audio.num_mel_bins, SAMPLE_RATE, HOP)

    def image(self, image: Image.Image, scaling: Scaling) -> Pictures:
        """Scales an image and cuts it into patches."""
        return self.image_patcher(scaled_image(image, scaling))

    def video(self, frames: Iterable[Tensor], scaling: Scaling) -> Pictures:
        """Scales a video's frames and cuts them into patches."""
        scaled = [scaled_frame(frame, scaling.first) for frame in frames]
        return self.video_patcher(resize(torch.cat(scaled).float(), scaling.final))

    def sound(self, samples: np.ndarray) -> Sound:
        """Computes the log-mel features of 16 kHz samples."""
        made = self._mels(
            samples,
            sampling_rate=SAMPLE_RATE,
            padding="max_length",
            max_length=len(samples) + SILENCE,
            return_tensors="pt",
        )
        return Sound(made["input_features"][0, :, : math.ceil(len(samples) / HOP)].T.contiguous())


def scaled_image(image: Image.Image, scaling: Scaling) -> Tensor:
    """An image at its final size, as [1, 3, height, width] uint8."""
    return resize(scaled_pixels(image, scaling.first)[None], scaling.final)


def scaled_frame(frame: Tensor, size: Size) -> Tensor:
    """A frame at `size`, as [1, 3, height, width] uint8. Like Qwen's utilities, it scales in float32."""
    return resize(frame[None].float(), size).clamp(0, 255).round().byte()


def _saved_area(saved: Any, path: Path) -> Area:
    """The pixel limits in a processor's saved settings."""
    if not isinstance(saved, dict) or not isinstance(size := saved.get("size") or {}, dict):
        raise wrong_checkpoint(f"{path} has a processor or a size that is not a JSON object")
    # As in transformers, min_pixels and max_pixels win over size. The defaults are Qwen's.
    least = saved.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels") or 3136
    most = saved.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels") or 12_845_056
    if not all(type(limit) in (int, float) and 0 < limit < math.inf for limit in (least, most)):
        raise wrong_checkpoint(f"{path} limits pixels to {least!r} and {most!r}, not to positive numbers")
    return Area(least, most)


def _normalization(saved: dict[str, Any]) -> tuple[Any, Any]:
    mean, std = saved.get("image_mean"), saved.get("image_std")
    return OPENAI_CLIP_MEAN if mean is None else mean, OPENAI_CLIP_STD if std is None else std
