"""Measures each item first, so that a prompt can be refused before its features are made."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.audio.reading import SAMPLE_RATE, TOKENS_A_SECOND, audio_warnings, read_audio
from qwen25_omni_neuron.inputs.embeddings.file import Embedding, open_embedding
from qwen25_omni_neuron.inputs.image.reading import image_warnings, read_image, size_of
from qwen25_omni_neuron.inputs.image.sizes import IMAGE_STEPS, SIZE_OPTIONS, Scaling, Size, Sizer
from qwen25_omni_neuron.inputs.messages.parsing import Item
from qwen25_omni_neuron.inputs.prompt.features import HOP, Features
from qwen25_omni_neuron.inputs.prompt.layout import Extent
from qwen25_omni_neuron.inputs.refusals import past_limit, unusable
from qwen25_omni_neuron.inputs.types import Encoded, Modality, Pictures, Sound, encoder_of
from qwen25_omni_neuron.inputs.video import sampling
from qwen25_omni_neuron.inputs.video.frame_list import is_frame_list, open_frame_list
from qwen25_omni_neuron.inputs.video.reading import open_video

_MOST_SOUND_TOKENS = TOKENS_A_SECOND * limits.MAX_AUDIO_SECONDS


@dataclass(frozen=True)
class Measured:
    """An item's size in tokens, and the functions that make its encoder inputs once it is known to fit."""

    extent: Extent
    makers: dict[Modality, Callable[[], Pictures | Sound | Encoded]]  # one for each encoder input
    warnings: tuple[str, ...] = ()
    late_warnings: Sequence[str] = ()  # filled by the makers, which may come upon damage


@dataclass(frozen=True, eq=False)
class Prepared:
    """An item whose encoder inputs are made. It can be the source of an item in any number of prompts."""

    extent: Extent
    media: dict[Modality, Pictures | Sound | Encoded]

    def measured(self) -> Measured:
        """Its size, and makers that have nothing left to do."""
        return Measured(self.extent, {kind: partial(self.media.__getitem__, kind) for kind in self.media})


@dataclass(frozen=True)
class _Still:
    """What is kept of an image between measuring it and making its patches."""

    item: Item
    size: Size
    warnings: tuple[str, ...]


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

    def measure_all(
        self, items: Sequence[Item], use_audio_in_video: bool, room: int, spare: int = 0
    ) -> list[Measured]:
        """Measures the items, and shrinks those at the default size or sampling to fit in `room` tokens.

        Images are shrunk only if the items would otherwise pass `room` by more than `spare` tokens.
        """
        usual: list[Measured] = []
        videos: dict[int, _Tracks] = {}
        images: dict[int, _Still] = {}
        for index, item in enumerate(items):
            opened, options = self._open(item, use_audio_in_video), item.options.keys()
            usual.append(self._usual(opened))
            if isinstance(opened, _Still) and (options - {"min_pixels"}).isdisjoint(SIZE_OPTIONS):
                images[index] = opened
            at_default = options.isdisjoint(sampling.FRAME_OPTIONS)
            if isinstance(opened, _Tracks) and at_default and not opened.pictures.listed:
                videos[index] = opened
            # Every clip is held until the prompt is built, so the limit is on their sum too.
            if sum(each.extent.sound_tokens for each in usual) > _MOST_SOUND_TOKENS:
                cause = f"takes the conversation's sound past the limit of {limits.MAX_AUDIO_SECONDS:,} s"
                raise past_limit(item, cause, "Send fewer or shorter clips")
        whole_images = self._fit_videos(usual, videos, room)
        if not images or _tokens(whole_images) <= room + spare:
            return whole_images
        for tokens in IMAGE_STEPS:
            capped = list(usual)
            for index, still in images.items():
                capped[index] = self._shrunk_image(still, tokens, usual[index])
            # The videos give up no more than the images do.
            chosen = self._fit_videos(capped, videos, room, least=tokens)
            if _tokens(chosen) <= room:
                break
        # If even the smallest images do not help, the refusal gives their real sizes.
        return chosen if _tokens(chosen) <= room + spare else whole_images

    def _fit_videos(
        self, usual: list[Measured], videos: dict[int, _Tracks], room: int, least: int = 0
    ) -> list[Measured]:
        """Shrinks the videos until all items fit, but by no step that allows fewer than `least` tokens."""
        chosen = list(usual)
        for max_frames, pair_tokens in sampling.SHRINK_STEPS:
            if _tokens(chosen) <= room or max_frames // 2 * pair_tokens < least:
                break
            for index, tracks in videos.items():
                limited = sampling.limited(tracks.item, max_frames, pair_tokens * self.sizer.token_side**2)
                chosen[index] = self._shrunk_video(replace(tracks, item=limited), usual[index])
        return chosen

    def _open(self, item: Item, use_sound: bool) -> _Still | _Tracks | Measured:
        """Reads an item once. Sound has only one size, so it is measured at once."""
        if isinstance(item.source, Prepared):
            return item.source.measured()
        if item.modality == "image":
            image = read_image(item)
            return _Still(item, size_of(image), image_warnings(item, image))
        return self._audio(item) if item.modality == "audio" else self._tracks(item, use_sound)

    def _usual(self, opened: _Still | _Tracks | Measured) -> Measured:
        if isinstance(opened, _Still):
            return self._image(opened, opened.item)
        return self._video(opened) if isinstance(opened, _Tracks) else opened

    def _image(self, still: _Still, sized: Item) -> Measured:
        """Measures an image at the size that the options of `sized` give."""
        scaling = self.sizer.image(sized, still.size, self.features.image_area)
        return Measured(
            Extent("image", self._grid(1, scaling)),
            # Decoded again, so that many photos are never held at full size together.
            {"image": lambda: self.features.image(read_image(still.item), scaling)},
            still.warnings + scaling.warnings,
        )

    def _shrunk_image(self, still: _Still, tokens: int, usual: Measured) -> Measured:
        if usual.extent.tokens <= tokens:
            return usual
        side = self.sizer.token_side
        own = still.item.options
        capped = {**own, "max_pixels": max(tokens * side**2, own.get("min_pixels", 0))}
        shrunk = self._image(still, replace(still.item, options=capped))
        if shrunk.extent.tokens >= usual.extent.tokens:
            return usual
        new, old = (Size(each.extent.grid[1] * side, each.extent.grid[2] * side) for each in (shrunk, usual))
        warning = (
            f"To fit the context, the {still.item.name} was scaled down to {new} pixels, not {old}. "
            "Set max_pixels to choose for yourself, or compile with a larger max_model_len."
        )
        return replace(shrunk, warnings=(warning, *shrunk.warnings))

    def _audio(self, item: Item) -> Measured:
        warnings = list[str]()
        samples = read_audio(item, warnings.append)
        tokens = (math.ceil(len(samples) / HOP) + 1) // 4  # the encoder halves the frames up, then down
        if tokens == 0:
            cause = f"has {1000 * len(samples) / SAMPLE_RATE:.0f} ms of sound, too little to hear"
            raise unusable(item, cause, "Give more than 20 ms")
        extent = Extent("audio", sound_tokens=tokens)
        warnings += audio_warnings(item)
        return Measured(extent, {"audio": lambda: self.features.sound(samples)}, tuple(warnings))

    def _tracks(self, item: Item, use_sound: bool) -> _Tracks | Measured:
        pictures = open_frame_list(item, self.sizer) if is_frame_list(item) else open_video(item)
        if pictures is None:
            sound = self._audio(item)
            warning = f"The {item.name} has no pictures, so it is heard as audio."
            return replace(sound, warnings=(warning, *sound.warnings))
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
            pictures.read_warnings,
        )

    def _shrunk_video(self, tracks: _Tracks, usual: Measured) -> Measured:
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


def _tokens(media: Sequence[Measured]) -> int:
    return sum(each.extent.tokens for each in media)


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
