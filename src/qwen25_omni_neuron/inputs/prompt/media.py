"""Measures each item first, so that a prompt can be refused before its features are made."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.audio.reading import SAMPLE_RATE, TOKENS_A_SECOND, Losses, read_audio
from qwen25_omni_neuron.inputs.audio.tracks import check_track
from qwen25_omni_neuron.inputs.embeddings.file import Embedding, open_embedding
from qwen25_omni_neuron.inputs.image.reading import image_warnings, read_image, size_of
from qwen25_omni_neuron.inputs.image.sizes import IMAGE_STEPS, SIZE_OPTIONS, Size, Sizer
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.prompt.features import HOP, Features
from qwen25_omni_neuron.inputs.prompt.layout import Extent
from qwen25_omni_neuron.inputs.refusals import past_limit, unusable
from qwen25_omni_neuron.inputs.types import Encoded, Modality, Pictures, Sound, encoder_of
from qwen25_omni_neuron.inputs.video import sampling
from qwen25_omni_neuron.inputs.video.frame_list import is_frame_list, open_frame_list
from qwen25_omni_neuron.inputs.video.reading import open_video

_MOST_SOUND_TOKENS = TOKENS_A_SECOND * limits.MAX_AUDIO_SECONDS
_NO_ROOM = (
    "It does not fit the context. Choose a part with video_start and video_end, or compile with a larger "
    "max_model_len."
)


@dataclass(frozen=True)
class Measured:
    """An item's size in tokens, and the functions that make its encoder inputs once it is known to fit."""

    extent: Extent
    makers: dict[Modality, Callable[[], Pictures | Sound | Encoded]]  # one for each encoder input
    warnings: tuple[str, ...] = ()
    late_warnings: Sequence[str] = ()  # filled by the makers, which may come upon damage
    pairs: Sequence[Callable[[], Pictures]] = ()  # of a live video, in which each is an input of its own


@dataclass(frozen=True, eq=False)
class Prepared:
    """An item that has been read. It can be the source of an item in any number of prompts.

    Its makers return the same objects each time, so the engine hashes them only once.
    """

    measured: Measured

    @property
    def extent(self) -> Extent:
        """Its size in tokens."""
        return self.measured.extent


@dataclass(frozen=True)
class _Still:
    """What is kept of an image between measuring it and making its patches."""

    item: MediaItem
    size: Size
    warnings: tuple[str, ...]

    @property
    def at_default(self) -> bool:
        """Whether the caller set no size, so that the image may be shrunk to fit."""
        return (self.item.options.keys() - {"min_pixels"}).isdisjoint(SIZE_OPTIONS)


@dataclass(frozen=True, eq=False)
class _Tracks:
    """A video's pictures and sound, which are read once however many samplings are tried."""

    item: MediaItem
    pictures: sampling.Video
    sound: Measured  # empty, but for a warning, where none is used

    @property
    def at_default(self) -> bool:
        """Whether the caller did not choose the frames, so that the video may be shrunk to fit."""
        return not self.pictures.listed and self.item.options.keys().isdisjoint(sampling.FRAME_OPTIONS)


_Opened = _Still | _Tracks | Measured


@dataclass(frozen=True)
class MediaReader:
    """Reads images, clips and videos far enough to know how many tokens they take."""

    features: Features
    sizer: Sizer
    hears: bool

    def measure_all(
        self, items: Sequence[MediaItem], use_audio_in_video: bool | None, room: int, spare: int = 0
    ) -> list[Measured]:
        """Measures the items, and shrinks those at the default size or sampling to fit in `room` tokens.

        Images are shrunk only if the items would otherwise pass `room` by more than `spare` tokens. If that
        is not enough, videos lose the sound that nobody asked for, the longest first.
        """
        opened = self._open_all(items, use_audio_in_video, room + spare)
        chosen = self._fit(opened, room, spare)
        heard = [each for each in opened if isinstance(each, _Tracks) and each.sound.makers]
        heard = [tracks for tracks in heard if not _is_wanted(tracks.item, use_audio_in_video)]
        if not heard or _tokens(chosen) <= room:
            return chosen
        heard.sort(key=lambda tracks: -tracks.sound.extent.sound_tokens)

        def without(count: int) -> list[_Opened]:
            muted = {tracks: _muted(tracks, _NO_ROOM) for tracks in heard[:count]}
            return [muted.get(each, each) if isinstance(each, _Tracks) else each for each in opened]

        counts = range(len(heard) + 1)
        count = bisect_left(counts, True, key=lambda each: _tokens(self._fit(without(each), room)) <= room)
        if count not in counts and _tokens(chosen) <= room + spare:  # the reply is short of room either way
            return chosen
        return self._fit(without(count), room, spare)

    def _open_all(self, items: Sequence[MediaItem], use_sound: bool | None, room: int) -> list[_Opened]:
        opened: list[_Opened] = []
        held = 0
        for item in items:
            opened.append(each := self._open(item, use_sound, min(room, _MOST_SOUND_TOKENS - held)))
            # Every clip is held until the prompt is built, so the limit is on their sum too.
            held += self._usual(each).extent.sound_tokens
            if held > _MOST_SOUND_TOKENS:
                cause = f"takes the conversation's sound past the limit of {limits.MAX_AUDIO_SECONDS:,} s"
                raise past_limit(item, cause, "Send fewer or shorter clips")
        return opened

    def _fit(self, opened: list[_Opened], room: int, spare: int = 0) -> list[Measured]:
        usual = list(map(self._usual, opened))
        videos: dict[int, _Tracks] = {}
        images: dict[int, _Still] = {}
        for index, each in enumerate(opened):
            if isinstance(each, _Still) and each.at_default:
                images[index] = each
            if isinstance(each, _Tracks) and each.at_default:
                videos[index] = each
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

    def _open(self, item: MediaItem, use_sound: bool | None, room: int) -> _Opened:
        """Reads an item once. Sound has only one size, so it is measured at once."""
        if isinstance(item.source, Prepared):
            return replace(item.source.measured, warnings=())  # the caller of `prepare` got them already
        if item.modality == "image":
            image = read_image(item)
            return _Still(item, size_of(image), image_warnings(item, image))
        return self._audio(item) if item.modality == "audio" else self._tracks(item, use_sound, room)

    def _usual(self, opened: _Opened) -> Measured:
        if isinstance(opened, _Still):
            return self._image(opened, opened.item)
        return self._video(opened) if isinstance(opened, _Tracks) else opened

    def _image(self, still: _Still, sized: MediaItem) -> Measured:
        """Measures an image at the size that the options of `sized` give."""
        scaling = self.sizer.image(sized, still.size, self.features.image_area)
        return Measured(
            Extent("image", (1, *self.sizer.grid(scaling.final))),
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

    def _audio(self, item: MediaItem) -> Measured:
        samples = read_audio(item, losses := Losses())
        if not (sound := self._sound(samples, losses)).makers:
            cause = f"has {1000 * len(samples) / SAMPLE_RATE:.0f} ms of sound, too little to hear"
            raise unusable(item, cause, "Give more than 20 ms")
        return sound

    def _sound(self, samples: np.ndarray, losses: Losses) -> Measured:
        tokens = (math.ceil(len(samples) / HOP) + 1) // 4  # the encoder halves the frames up, then down
        make = partial(self.features.sound, samples)
        extent = Extent("audio", sound_tokens=tokens)
        return Measured(extent, {"audio": make} if tokens else {}, tuple(losses.warnings))

    def _tracks(self, item: MediaItem, use_sound: bool | None, room: int) -> _Tracks | Measured:
        pictures = open_frame_list(item, self.sizer) if is_frame_list(item) else open_video(item)
        if pictures is None:
            sound = self._audio(item)
            warning = f"The {item.name} has no pictures, so it is heard as audio."
            return replace(sound, warnings=(warning, *sound.warnings))
        sampling.sample(item, pictures)  # refuses bad options before the sound is decoded
        silent = _Tracks(item, pictures, Measured(Extent("audio"), {}))
        if not pictures.has_sound:
            check_track(item, 0)
        if not pictures.has_sound or use_sound is False:
            return silent
        if _is_wanted(item, use_sound):
            return replace(silent, sound=self._sound(read_audio(item, losses := Losses()), losses))
        return self._with_usable_sound(silent, room)

    def _with_usable_sound(self, silent: _Tracks, room: int) -> _Tracks:
        """Adds a video's sound that the caller did not ask for. If it is unusable, warns and goes without."""
        if not self.hears:
            return _muted(silent, "This build has no audio component. Compile it with one.")
        try:
            samples = read_audio(silent.item, losses := Losses(), max(0, room) / TOKENS_A_SECOND + 1)
        except InputError as error:
            return _muted(silent, str(error))
        sound = self._sound(samples, losses)
        return _muted(silent, _NO_ROOM) if sound.extent.sound_tokens > room else replace(silent, sound=sound)

    def _video(self, tracks: _Tracks) -> Measured:
        pictures, sound = tracks.pictures, tracks.sound
        frames, fps = sampling.sample(tracks.item, pictures)
        scaling = self.sizer.video(tracks.item, pictures.size, len(frames))
        pair = self.sizer.vision.temporal_patch_size
        grid = (len(frames) // pair, *self.sizer.grid(scaling.final))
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
        if sound := shrunk.extent.sound_tokens:
            warning += (
                f" Its sound takes {sound:,} tokens: turn off use_audio_in_video to spend them on pictures."
            )
        return replace(shrunk, warnings=(warning, *shrunk.warnings))

    def _describe(self, extent: Extent) -> str:
        pairs, rows, columns = extent.grid
        pair, side = self.sizer.vision.temporal_patch_size, self.sizer.token_side
        fps = pair / extent.seconds_per_pair
        return f"{pairs * pair} frames of {columns * side}x{rows * side} at {fps:.2g} a second"


def measure_embedding(item: MediaItem, width: int, use_audio_in_video: bool | None) -> Measured:
    """Measures an item that is already encoded. A video's sound follows `use_audio_in_video` here too."""
    embedding = open_embedding(item, width)
    has_sound, is_video = "audio" in embedding.tensors, item.modality == "video"
    with_sound = is_video and has_sound and use_audio_in_video is not False
    used: list[Modality] = ["video", "audio"] if with_sound else [item.modality]
    sound_tokens = len(embedding.tensors["audio"]) if "audio" in used else 0
    warning = f"The {item.name} was encoded without sound, so only its pictures are used."
    return Measured(
        Extent(item.modality, embedding.grid, embedding.seconds_per_pair, sound_tokens),
        {modality: partial(_encoded, embedding, encoder_of(modality), item.name) for modality in used},
        (warning,) if is_video and use_audio_in_video and not has_sound else (),
    )


def _tokens(media: Sequence[Measured]) -> int:
    return sum(each.extent.tokens for each in media)


def _encoded(embedding: Embedding, encoder: str, name: str) -> Encoded:
    # A copy, since the caller may change its tensor while the request waits.
    values = embedding.tensors[encoder].detach().to("cpu", torch.float32, copy=True)
    return Encoded(values, embedding.fingerprints[encoder], name)


def _is_wanted(video: MediaItem, use_sound: bool | None) -> bool:
    """Whether the caller asked for this video's sound, and would rather be refused than go without."""
    return bool(use_sound) or "audio_track" in video.options


def _muted(tracks: _Tracks, reason: str) -> _Tracks:
    warning = f"The sound of the {tracks.item.name} is left out. {reason}"
    return replace(tracks, sound=Measured(Extent("audio"), {}, (warning,)))
