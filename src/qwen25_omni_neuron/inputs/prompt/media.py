"""Measures each item first, so that a prompt can be refused before its features are made."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.audio.reading import SAMPLE_RATE, audio_warnings, read_audio
from qwen25_omni_neuron.inputs.embeddings.file import Embedding, open_embedding
from qwen25_omni_neuron.inputs.image.reading import image_warnings, read_image, size_of
from qwen25_omni_neuron.inputs.image.sizes import Scaling, Sizer
from qwen25_omni_neuron.inputs.messages.parsing import Item
from qwen25_omni_neuron.inputs.prompt.features import HOP, Features
from qwen25_omni_neuron.inputs.prompt.layout import Extent
from qwen25_omni_neuron.inputs.refusals import past_limit, unusable
from qwen25_omni_neuron.inputs.types import Encoded, Modality, Pictures, Sound, encoder_of
from qwen25_omni_neuron.inputs.video import sampling
from qwen25_omni_neuron.inputs.video.frame_list import is_frame_list, open_frame_list
from qwen25_omni_neuron.inputs.video.reading import open_video

_MOST_SOUND_TOKENS = 25 * limits.MAX_AUDIO_SECONDS


@dataclass(frozen=True)
class Measured:
    """An item's size in tokens, and the functions that make its encoder inputs once it is known to fit."""

    extent: Extent
    makers: dict[Modality, Callable[[], Pictures | Sound | Encoded]]  # one for each encoder input
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Tracks:
    """A video's pictures and sound, which are read once however many samplings are tried."""

    item: Item
    pictures: sampling.Video
    sound: Measured  # empty, but for a warning, where none is used


@dataclass(frozen=True)
class MediaReader:
    """Reads images, clips and videos far enough to know how many tokens they take."""

    features: Features
    sizer: Sizer

    def measure(self, item: Item, use_audio_in_video: bool) -> Measured:
        """Measures one item, with no regard to the context."""
        if item.modality == "video":
            return self._video(self._open(item, use_audio_in_video))
        return self._image(item) if item.modality == "image" else self._audio(item)

    def measure_all(self, items: Sequence[Item], use_audio_in_video: bool, room: int) -> list[Measured]:
        """Measures the items, and shrinks videos at the default sampling until all fit in `room` tokens."""
        usual: list[Measured] = []
        shrinkable: dict[int, _Tracks] = {}
        for index, item in enumerate(items):
            at_default = item.options.keys().isdisjoint(sampling.FRAME_OPTIONS)
            if item.modality == "video" and at_default and not is_frame_list(item):
                shrinkable[index] = self._open(item, use_audio_in_video)
                usual.append(self._video(shrinkable[index]))
            else:
                usual.append(self.measure(item, use_audio_in_video))
            # Every clip is held until the prompt is built, so the limit is on their sum too.
            if sum(each.extent.sound_tokens for each in usual) > _MOST_SOUND_TOKENS:
                cause = f"takes the conversation's sound past the limit of {limits.MAX_AUDIO_SECONDS:,} s"
                raise past_limit(item, cause, "Send fewer or shorter clips")
        chosen = list(usual)
        for max_frames, pair_tokens in sampling.SHRINK_STEPS:
            if sum(each.extent.tokens for each in chosen) <= room:
                break
            for index, tracks in shrinkable.items():
                limited = sampling.limited(tracks.item, max_frames, pair_tokens * self.sizer.token_side**2)
                chosen[index] = self._shrunk(replace(tracks, item=limited), usual[index])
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
        tokens = (math.ceil(len(samples) / HOP) + 1) // 4  # the encoder halves the frames up, then down
        if tokens == 0:
            cause = f"has {1000 * len(samples) / SAMPLE_RATE:.0f} ms of sound, too little to hear"
            raise unusable(item, cause, "Give more than 20 ms")
        extent = Extent("audio", sound_tokens=tokens)
        return Measured(extent, {"audio": lambda: self.features.sound(samples)}, audio_warnings(item))

    def _open(self, item: Item, use_sound: bool) -> _Tracks:
        pictures = open_frame_list(item, self.sizer) if is_frame_list(item) else open_video(item)
        sampling.sample(item, pictures)  # refuses bad options before the sound is decoded
        if pictures.has_sound and use_sound:
            return _Tracks(item, pictures, self._audio(item))
        warnings = _sound_warnings(item, pictures.has_sound, use_sound)
        return _Tracks(item, pictures, Measured(Extent("audio"), {}, warnings))

    def _video(self, tracks: _Tracks) -> Measured:
        pictures, sound = tracks.pictures, tracks.sound
        frames, fps = sampling.sample(tracks.item, pictures)
        scaling = self.sizer.video(tracks.item, pictures.size, len(frames))
        pair = self.sizer.vision.temporal_patch_size
        grid = self._grid(len(frames) // pair, scaling)
        return Measured(
            Extent("video", grid, pair / fps, sound.extent.sound_tokens),
            {"video": lambda: self.features.video(pictures.read(frames), scaling), **sound.makers},
            pictures.warnings + scaling.warnings + sound.warnings,
        )

    def _shrunk(self, tracks: _Tracks, usual: Measured) -> Measured:
        shrunk = self._video(tracks)
        if shrunk.extent.tokens >= usual.extent.tokens:
            return usual
        warning = (
            f"To fit the context, the {tracks.item.name} was sampled as {self._describe(shrunk.extent)}, not "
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


def measure_embedding(item: Item, width: int, use_audio_in_video: bool) -> Measured:
    """Measures an item that is already encoded. A video's sound follows `use_audio_in_video` here too."""
    embedding = open_embedding(item, width)
    has_sound, is_video = "audio" in embedding.tensors, item.modality == "video"
    with_sound = is_video and has_sound and use_audio_in_video
    used: list[Modality] = ["video", "audio"] if with_sound else [item.modality]
    sound_tokens = len(embedding.tensors["audio"]) if "audio" in used else 0
    return Measured(
        Extent(item.modality, embedding.grid, embedding.seconds_per_pair, sound_tokens),
        {modality: partial(_encoded, embedding, encoder_of(modality), item.name) for modality in used},
        _sound_warnings(item, has_sound, use_audio_in_video) if is_video else (),
    )


def _encoded(embedding: Embedding, encoder: str, name: str) -> Encoded:
    # A copy, since the caller may change its tensor while the request waits.
    values = embedding.tensors[encoder].detach().to("cpu", torch.float32, copy=True)
    return Encoded(values, embedding.fingerprints[encoder], name)


def _sound_warnings(video: Item, has_sound: bool, use_sound: bool) -> tuple[str, ...]:
    if has_sound == use_sound:
        return ()
    if has_sound:
        return (f"The sound of the {video.name} is not used. Set use_audio_in_video to include it.",)
    lack = "was encoded without sound" if video.embedded else "has no sound track"
    return (f"The {video.name} {lack}, so only its pictures are used.",)
