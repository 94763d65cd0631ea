"""Patches and log-mel features, made by transformers' own processors."""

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
from qwen25_omni_neuron.inputs.prompt.settings import read_picture_settings
from qwen25_omni_neuron.inputs.types import Pictures, Sound

HOP = 160  # samples between mel frames
SILENCE = 640  # the reference pads to 300 s, but no frame of the clip reaches further than this


def mel_frames(samples: int) -> int:
    return -(-samples // HOP)


class Features:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        images, videos = read_picture_settings(folder)
        self.image_area = Area(images.min_pixels, images.max_pixels)
        self.frame_area = None if videos is None else Area(videos.min_pixels, videos.max_pixels)
        settings: dict[str, Any] = {
            "patch_size": config.vision.patch_size,
            "temporal_patch_size": config.vision.temporal_patch_size,
            "merge_size": config.vision.spatial_merge_size,
            "do_resize": False,
        }
        self._images = Qwen2VLImageProcessorFast(**settings, **images.normalization)
        self._videos = Qwen2VLVideoProcessor(**settings, **(videos or images).normalization)
        self._mels = WhisperFeatureExtractor(config.audio.num_mel_bins, SAMPLE_RATE, HOP)

    def image(self, image: Image.Image, scaling: Scaling) -> Pictures:
        pixels = _rescale(self._images, scaled_pixels(image, scaling.first), scaling)
        made = self._images(images=[pixels], input_data_format="channels_first", return_tensors="pt")
        return Pictures(made["pixel_values"], tuple(made["image_grid_thw"][0].tolist()))

    def video(self, frames: Iterable[Tensor], scaling: Scaling) -> Pictures:
        scaled = [resize(frame, scaling.first, InterpolationMode.BICUBIC, antialias=True) for frame in frames]
        pixels = _rescale(self._videos, torch.stack(scaled).float(), scaling)
        made = self._videos(videos=[pixels], input_data_format="channels_first", return_tensors="pt")
        return Pictures(made["pixel_values_videos"].flatten(0, -2), tuple(made["video_grid_thw"][0].tolist()))

    def sound(self, samples: np.ndarray) -> Sound:
        made = self._mels(
            samples,
            sampling_rate=SAMPLE_RATE,
            padding="max_length",
            max_length=len(samples) + SILENCE,
            return_tensors="pt",
        )
        return Sound(made["input_features"][0, :, : mel_frames(len(samples))].T.contiguous())


def _rescale(processor: Any, pixels: Tensor, scaling: Scaling) -> Tensor:
    """The processor's own scaling, to the size that the tokens were counted for."""
    return processor.resize(
        pixels, SizeDict(**scaling.final._asdict()), interpolation=InterpolationMode.BICUBIC
    )
