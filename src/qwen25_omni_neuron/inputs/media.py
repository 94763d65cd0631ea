"""Measures each item first, so that a prompt can be refused before its features are made."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qwen25_omni_neuron.inputs.audio import SAMPLE_RATE, read_audio
from qwen25_omni_neuron.inputs.features import Features, mel_frames
from qwen25_omni_neuron.inputs.image import IMAGE_TOKENS, read_image, size_of
from qwen25_omni_neuron.inputs.layout import Extent
from qwen25_omni_neuron.inputs.messages import Item
from qwen25_omni_neuron.inputs.sizes import Scaling, Sizer
from qwen25_omni_neuron.inputs.sources import unusable
from qwen25_omni_neuron.inputs.types import Modality, Pictures, Sound
from qwen25_omni_neuron.inputs.video import FRAME_TOKENS, open_video, pair_tokens


@dataclass(frozen=True)
class Measured:
    extent: Extent
    makers: dict[Modality, Callable[[], Pictures | Sound]]  # one for each encoder input
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class MediaReader:
    features: Features
    sizer: Sizer

    def measure(self, item: Item, use_audio_in_video: bool) -> Measured:
        if item.modality == "video":
            return self._video(item, use_audio_in_video)
        return self._image(item) if item.modality == "image" else self._audio(item)

    def _image(self, item: Item) -> Measured:
        image = read_image(item)
        area = self.sizer.area(*IMAGE_TOKENS)
        scaling = self.sizer.scaling(item, size_of(image), area, self.features.image_area)
        extent = Extent("image", self._grid(1, scaling))
        return Measured(extent, {"image": lambda: self.features.image(image, scaling)}, scaling.warnings)

    def _audio(self, item: Item) -> Measured:
        samples = read_audio(item)
        extent = Extent("audio", sound_tokens=_sound_tokens(item, samples))
        return Measured(extent, {"audio": lambda: self.features.sound(samples)})

    def _video(self, item: Item, use_sound: bool) -> Measured:
        video = open_video(item, self.sizer.token_side)
        area = self.sizer.area(*pair_tokens(video.count))
        scaling = self.sizer.scaling(item, video.size, area, self.sizer.area(*FRAME_TOKENS))
        makers: dict[Modality, Callable[[], Pictures | Sound]] = {
            "video": lambda: self.features.video(video.frames(), scaling)
        }
        warnings, sound_tokens = scaling.warnings, 0
        if video.has_sound and use_sound:
            samples = read_audio(item)
            sound_tokens = _sound_tokens(item, samples)
            makers["audio"] = lambda: self.features.sound(samples)
        elif video.has_sound:
            warnings += (f"The sound of the {item.name} is not used. Set use_audio_in_video to include it.",)
        elif use_sound:
            warnings += (f"The {item.name} has no sound track, so only its pictures are used.",)
        pair = self.sizer.vision.temporal_patch_size
        extent = Extent("video", self._grid(video.count // pair, scaling), pair / video.fps, sound_tokens)
        return Measured(extent, makers, warnings)

    def _grid(self, pairs: int, scaling: Scaling) -> tuple[int, int, int]:
        side = self.sizer.token_side
        return pairs, scaling.final.height // side, scaling.final.width // side


def _sound_tokens(item: Item, samples: np.ndarray) -> int:
    """The encoder halves the frames twice: rounding up, then down."""
    tokens = (mel_frames(len(samples)) + 1) // 4
    if tokens == 0:
        milliseconds = 1000 * len(samples) / SAMPLE_RATE
        raise unusable(
            item, f"has {milliseconds:.0f} ms of sound, too little to hear", "Give more than 20 ms"
        )
    return tokens
