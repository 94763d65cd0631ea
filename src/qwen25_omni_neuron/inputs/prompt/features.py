"""Patches and log-mel features, made by transformers' own processors."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import resize
from transformers import Qwen2VLImageProcessorFast, Qwen2VLVideoProcessor, WhisperFeatureExtractor
from transformers.image_utils import SizeDict

from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.inputs.audio.reading import SAMPLE_RATE
from qwen25_omni_neuron.inputs.image.reading import scaled_pixels
from qwen25_omni_neuron.inputs.image.sizes import Area, Scaling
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
        settings: dict[str, Any] = {
            "patch_size": config.vision.patch_size,
            "temporal_patch_size": config.vision.temporal_patch_size,
            "merge_size": config.vision.spatial_merge_size,
            "do_resize": False,
        }
        self._images = Qwen2VLImageProcessorFast(**settings, **_normalization(images))
        self._videos = Qwen2VLVideoProcessor(**settings, **_normalization(videos))
        self._mels = WhisperFeatureExtractor(config.audio.num_mel_bins, SAMPLE_RATE, HOP)

    def image(self, image: Image.Image, scaling: Scaling) -> Pictures:
        """Scales an image and cuts it into patches."""
        pixels = _rescale(self._images, scaled_pixels(image, scaling.first), scaling)
        made = self._images(images=[pixels], input_data_format="channels_first", return_tensors="pt")
        return Pictures(made["pixel_values"], tuple(made["image_grid_thw"][0].tolist()))

    def video(self, frames: Iterable[Tensor], scaling: Scaling) -> Pictures:
        """Scales a video's frames and cuts them into patches."""
        scaled = [resize(frame, scaling.first, InterpolationMode.BICUBIC, antialias=True) for frame in frames]
        pixels = _rescale(self._videos, torch.stack(scaled).float(), scaling)
        made = self._videos(videos=[pixels], input_data_format="channels_first", return_tensors="pt")
        return Pictures(made["pixel_values_videos"].flatten(0, -2), tuple(made["video_grid_thw"][0].tolist()))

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


def _normalization(saved: dict[str, Any]) -> dict[str, Any]:
    return {key: saved[key] for key in ("image_mean", "image_std") if key in saved}


def _rescale(processor: Any, pixels: Tensor, scaling: Scaling) -> Tensor:
    """The processor's own scaling, to the size that the tokens were counted for."""
    size = SizeDict(**scaling.final._asdict())
    return processor.resize(pixels, size, interpolation=InterpolationMode.BICUBIC)
