"""Measures each item first, so that a prompt can be refused before its features are made."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.audio.reading import SAMPLE_RATE, audio_warnings, read_audio
from qwen25_omni_neuron.inputs.image.reading import image_warnings, read_image, size_of
from qwen25_omni_neuron.inputs.image.sizes import Scaling, Sizer
from qwen25_omni_neuron.inputs.messages.parsing import Item
from qwen25_omni_neuron.inputs.prompt.features import Features, mel_frames
from qwen25_omni_neuron.inputs.prompt.layout import Extent
from qwen25_omni_neuron.inputs.refusals import past_limit, unusable
from qwen25_omni_neuron.inputs.types import Modality, Pictures, Sound
from qwen25_omni_neuron.inputs.video.fitting import STEPS, Step, at_step, left_at_default
from qwen25_omni_neuron.inputs.video.footage import Footage
from qwen25_omni_neuron.inputs.video.frame_list import is_listed, open_frames
from qwen25_omni_neuron.inputs.video.reading import open_video
from qwen25_omni_neuron.inputs.video.sampling import sample

_MOST_SOUND_TOKENS = 25 * limits.MAX_AUDIO_SECONDS


@dataclass(frozen=True)
class Measured:
    extent: Extent
    makers: dict[Modality, Callable[[], Pictures | Sound]]  # one for each encoder input
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Video:
    """What is read once, however many samplings are tried."""

    item: Item
    footage: Footage
    sound: Measured  # empty, but for a warning, where none is used


@dataclass(frozen=True)
class MediaReader:
    features: Features
    sizer: Sizer

    def measure(self, item: Item, use_audio_in_video: bool) -> Measured:
        if item.modality == "video":
            return self._video(self._open(item, use_audio_in_video))
        return self._image(item) if item.modality == "image" else self._audio(item)

    def measure_all(self, items: Sequence[Item], use_audio_in_video: bool, room: int) -> list[Measured]:
        """Shrinks the videos left at the default sampling until all fits in `room` tokens, if it can."""
        usual: list[Measured] = []
        free: dict[int, _Video] = {}
        for index, item in enumerate(items):
            if item.modality == "video" and left_at_default(item) and not is_listed(item):
                free[index] = self._open(item, use_audio_in_video)
                usual.append(self._video(free[index]))
            else:
                usual.append(self.measure(item, use_audio_in_video))
            # Every clip is held until the prompt is built, so the limit is on their sum too.
            if sum(each.extent.sound_tokens for each in usual) > _MOST_SOUND_TOKENS:
                cause = f"takes the conversation's sound past the limit of {limits.MAX_AUDIO_SECONDS:,} s"
                raise past_limit(item, cause, "Send fewer or shorter clips")
        chosen = list(usual)
        for step in STEPS:
            if sum(each.extent.tokens for each in chosen) <= room:
                break
            for index, video in free.items():
                chosen[index] = self._shrunk(video, step, usual[index])
        return chosen

    def _image(self, item: Item) -> Measured:
        image = read_image(item)
        scaling = self.sizer.image(item, size_of(image), self.features.image_area)
        return Measured(
            Extent("image", self._grid(1, scaling)),
            # Decoded again, so that many photos are never held at full size together.
            {"image": lambda: self.features.image(read_image(item), scaling)},
            image_warnings(item, image) + scaling.warnings,
        )

    def _audio(self, item: Item) -> Measured:
        samples = read_audio(item)
        extent = Extent("audio", sound_tokens=_sound_tokens(item, samples))
        return Measured(extent, {"audio": lambda: self.features.sound(samples)}, audio_warnings(item))

    def _open(self, item: Item, use_sound: bool) -> _Video:
        footage = open_frames(item, self.sizer) if is_listed(item) else open_video(item)
        sample(item, footage)  # refuses bad options before the sound is decoded
        if footage.has_sound and use_sound:
            return _Video(item, footage, self._audio(item))
        warnings = []
        if footage.has_sound:
            warnings.append(
                f"The sound of the {item.name} is not used. Set use_audio_in_video to include it."
            )
        elif use_sound:
            warnings.append(f"The {item.name} has no sound track, so only its pictures are used.")
        return _Video(item, footage, Measured(Extent("audio"), {}, tuple(warnings)))

    def _video(self, video: _Video) -> Measured:
        footage, sound = video.footage, video.sound
        sampling = sample(video.item, footage)
        scaling = self.sizer.video(video.item, footage.size, sampling.count)
        pair = self.sizer.vision.temporal_patch_size
        grid = self._grid(sampling.count // pair, scaling)
        return Measured(
            Extent("video", grid, pair / sampling.fps, sound.extent.sound_tokens),
            {"video": lambda: self.features.video(footage.read(sampling.frames()), scaling), **sound.makers},
            footage.warnings + scaling.warnings + sound.warnings,
        )

    def _shrunk(self, video: _Video, step: Step, usual: Measured) -> Measured:
        shrunk = self._video(replace(video, item=at_step(video.item, step, self.sizer.token_side)))
        if shrunk.extent.tokens >= usual.extent.tokens:
            return usual
        warning = (
            f"To fit the context, the {video.item.name} was sampled as {self._describe(shrunk.extent)}, not "
            f"{self._describe(usual.extent)}. Set max_frames and max_pixels to choose for yourself, or "
            "compile with a larger max_model_len."
        )
        return replace(shrunk, warnings=(warning, *shrunk.warnings))

    def _describe(self, extent: Extent) -> str:
        pairs, rows, columns = extent.grid
        pair, side = self.sizer.vision.temporal_patch_size, self.sizer.token_side
        fps = pair / extent.seconds_per_pair
        return f"{pairs * pair} frames of {columns * side}x{rows * side} at {fps:.2g} a second"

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
