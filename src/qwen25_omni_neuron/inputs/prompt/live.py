"""The pictures of a live call. Each is read once, and then serves as an image or as a frame of a video.

They are kept as pixels, since patches take eight times the room and most frames are never used.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from qwen25_omni_neuron.inputs.image.patches import Patcher
from qwen25_omni_neuron.inputs.image.reading import image_warnings, read_image, scaled_pixels, size_of
from qwen25_omni_neuron.inputs.image.sizes import Size, Sizer
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.prompt.features import Features, scaled_frame, scaled_image
from qwen25_omni_neuron.inputs.prompt.layout import Extent
from qwen25_omni_neuron.inputs.prompt.media import Measured, Prepared
from qwen25_omni_neuron.inputs.types import Pictures
from qwen25_omni_neuron.inputs.video.pairing import TICK_MS, pair_up

MAX_FRAME_PIXELS = 3840 * 2160  # a larger picture is a photo
# Frames are compared by the mean colours of squares, which even out a camera's noise. A change counts as
# noise up to FEWEST_LEVELS of 255 in a still picture, such as a screen, and up to MOST_LEVELS in a noisy one.
SQUARE, FEWEST_LEVELS, MOST_LEVELS = 8, 2, 12


@dataclass(eq=False)
class Frame:
    """A picture scaled as a video's frame."""

    original: Size
    pixels: Tensor  # [1, 3, height, width] uint8
    grid: tuple[int, int]  # the rows and columns of its tokens
    squares: np.ndarray
    patcher: Patcher

    def looks_like(self, other: "Frame") -> bool:
        """Whether the two differ only by noise."""
        if self.original != other.original:
            return False
        changes = np.abs(self.squares.astype(np.int16) - other.squares)
        noise = 4 * np.percentile(changes, 90)  # beyond the largest of as many normal draws
        return bool(changes.max() <= min(FEWEST_LEVELS + noise, MOST_LEVELS))

    def paired_with(self, second: "Frame") -> Pictures:
        """The patches of a pair. They are made once."""
        if (pair := self._pair.get(second)) is None:
            self._pair.clear()
            pair = self._pair[second] = self.patcher(torch.cat([self.pixels, second.pixels]))
        return pair

    @cached_property
    def _pair(self) -> "WeakKeyDictionary[Frame, Pictures]":
        return WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Still:
    """A picture scaled as an image, and also as a frame unless it is too large. It can be pickled."""

    original: Size
    pixels: Tensor
    grid: tuple[int, int]
    patcher: Patcher
    warnings: tuple[str, ...]
    frame: Frame | None

    def as_image(self) -> Prepared:
        """The image. Its patches are made when a prompt first needs them."""
        make = cache(partial(self.patcher, self.pixels))
        return Prepared(Measured(Extent("image", (1, *self.grid)), {"image": make}, self.warnings))


def read_still(item: MediaItem, frame_pixels: int, features: Features, sizer: Sizer) -> Still:
    """Reads an image. As a frame, it is scaled as in a video whose `max_pixels` is `frame_pixels`."""
    image = read_image(item)
    size, frame = size_of(image), None
    if math.prod(size) <= MAX_FRAME_PIXELS:
        small = sizer.video(replace(item, options={"max_pixels": frame_pixels}), size, frames=2).final
        pixels, squares = scaled_frame(scaled_pixels(image, size), small), np.asarray(image.reduce(SQUARE))
        frame = Frame(size, pixels, sizer.grid(small), squares, features.video_patcher)
    scaling = sizer.image(item, size, features.image_area)
    pixels, warnings = scaled_image(image, scaling), image_warnings(item, image) + scaling.warnings
    return Still(size, pixels, sizer.grid(scaling.final), features.image_patcher, warnings, frame)


def live_video(frames: Sequence[Frame], times_ms: Sequence[int], sound: Prepared) -> Prepared:
    """Makes a video with `sound` as its track, from frames that arrived `times_ms` into that sound."""
    pairs = pair_up(times_ms)
    extent = Extent(
        "video",
        (len(pairs), *frames[0].grid),
        sound_tokens=sound.extent.sound_tokens,
        pair_seconds=tuple(pair.tick * TICK_MS / 1000 for pair in pairs),
    )
    makers = [partial(frames[pair.first].paired_with, frames[pair.second]) for pair in pairs]
    return Prepared(Measured(extent, sound.measured.makers, pairs=makers))
