"""The sizes that pictures are scaled to, by Qwen's rules and an item's options."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from qwen25_omni_neuron.checkpoint.config import VisionConfig
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.refusals import bad_option, unusable

MAX_ASPECT_RATIO = 200
IMAGE_TOKENS = (4, 16384)  # the least and the most that Qwen gives an image
FRAME_TOKENS = (128, 768)  # and a pair of frames
VIDEO_TOKENS = 115_200  # the most that it gives all pairs together
# Ever lower caps on the tokens of images that overflow the context. The steps are coarse so that a follow-up
# turn usually gets the same sizes and can reuse its cache.
IMAGE_STEPS = (12288, 8192, 6144, 4096, 3072, 2048, 1536, 1024, 768, 512, 384, 256, 192, 128, 96, 64)
SIZE_OPTIONS = ("min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width")


class Size(NamedTuple):
    """A picture's size in pixels."""

    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


class Area(NamedTuple):
    """A range of pixel counts."""

    least: float
    most: float


@dataclass(frozen=True)
class Scaling:
    """The two sizes that a picture passes through: that of Qwen's utilities, then the processor's."""

    first: Size
    final: Size
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sizer:
    """Chooses the sizes of images and frames, within the largest compiled vision bucket."""

    vision: VisionConfig
    max_patches: int
    frame_area: Area | None = None  # what the checkpoint saved for its video processor

    @property
    def token_side(self) -> int:
        """Pixels along one side of a token."""
        return self.vision.patch_size * self.vision.spatial_merge_size

    def grid(self, size: Size) -> tuple[int, int]:
        """The rows and columns of tokens in a scaled picture."""
        return size.height // self.token_side, size.width // self.token_side

    def image(self, item: MediaItem, size: Size, processor: Area) -> Scaling:
        """Sizes an image. `processor` holds the checkpoint's own pixel limits."""
        self._check_options(item)
        return self._scaling(item, _first_size(item, size, self.token_side), processor)

    def listed_frame(self, item: MediaItem, size: Size) -> Size:
        """Sizes one frame of a list. Qwen's utilities treat it as an image, in steps of two tokens."""
        self._check_options(item)
        return _first_size(item, size, 2 * self.token_side)

    def video(self, item: MediaItem, size: Size, frames: int) -> Scaling:
        """Sizes the frames of a video, which share a budget of pixels."""
        self._check_options(item)
        options, usual = item.options, _area(FRAME_TOKENS, self.token_side)
        least = options.get("min_pixels", usual.least)
        share = options.get("total_pixels", VIDEO_TOKENS * self.token_side**2) / frames * 2
        most = min(max(min(usual.most, share), int(least * 1.05)), options.get("max_pixels", math.inf))
        # Checkpoints save Qwen's image range for videos too, so only a lower cap was chosen on purpose.
        processor = self.frame_area if self.frame_area and self.frame_area.most < usual.most else usual
        return self._scaling(item, _first_size(item, size, self.token_side, Area(least, most)), processor)

    def _scaling(self, item: MediaItem, first: Size, processor: Area) -> Scaling:
        if not item.options.keys().isdisjoint(SIZE_OPTIONS):
            processor = Area(0, processor.most)  # its floor would undo what the item asks for
        final = _snap(first, self.token_side, processor)
        if not self._fits(final):
            smaller = self._shrink(final)
            warning = (
                f"The {item.name} was scaled down to {smaller} pixels, not {final}, to fit the largest "
                f"vision bucket of {self.max_patches:,} patches. Compile a larger one to keep the detail."
            )
            return Scaling(smaller, smaller, (warning,))
        if final != first and not item.options.keys().isdisjoint(("min_pixels", "resized_height")):
            warning = (
                f"The {item.name} was scaled down to {final} pixels, not {first}, as the model takes "
                f"at most {processor.most:,.0f}."
            )
            return Scaling(first, final, (warning,))
        return Scaling(first, final)

    def _check_options(self, item: MediaItem) -> None:
        options = item.options
        token, largest = self.token_side**2, _area(IMAGE_TOKENS, self.token_side).most
        sides = [options[key] for key in ("resized_height", "resized_width") if key in options]
        if len(sides) == 1:
            raise bad_option(item, "has only one of resized_height and resized_width", "Give both")
        if sides and max(sides) > MAX_ASPECT_RATIO * min(sides):
            raise bad_option(item, f"would be resized thinner than {MAX_ASPECT_RATIO}:1", "Widen it")
        if options.get("max_pixels", token) < token:
            raise bad_option(item, f"has a max_pixels below one token's {token}", "Count pixels, not tokens")
        if options.get("min_pixels", 0) > (most := min(options.get("max_pixels", largest), largest)):
            raise bad_option(item, f"has a min_pixels above its most, {most:,.0f}", "Lower min_pixels")

    def _fits(self, size: Size) -> bool:
        rows, columns = (side // self.vision.patch_size for side in size)
        return self.vision.padded_patches(rows, columns) <= self.max_patches

    def _shrink(self, size: Size) -> Size:
        """The largest size of the same shape that fits."""
        for tokens in range(max(size) // self.token_side, 0, -1):
            smaller = Size(*(max(1, round(tokens * side / max(size))) * self.token_side for side in size))
            if self._fits(smaller):
                return smaller
        raise ValueError(f"max_patches={self.max_patches} is less than one attention window")


def check_shape(item: MediaItem, size: Size) -> None:
    """Refuses a picture that is empty or too thin."""
    if min(size) == 0 or max(size) > MAX_ASPECT_RATIO * min(size):
        raise unusable(item, f"is {size} pixels, thinner than {MAX_ASPECT_RATIO}:1", "Crop or pad it")


def _snap(size: Size, step: int, area: Area) -> Size:
    """The nearest size whose sides are multiples of `step`, scaled to bring its pixels within `area`."""
    steps = [max(1, round(side / step)) for side in size]
    if math.prod(steps) * step**2 > area.most:
        return _just_under(size, step, area.most)
    if math.prod(steps) * step**2 < area.least:
        shortfall = math.sqrt(area.least / math.prod(size))
        steps = [math.ceil(side * shortfall / step) for side in size]
    return Size(steps[0] * step, steps[1] * step)


def _first_size(item: MediaItem, size: Size, step: int, area: Area | None = None) -> Size:
    """The size that Qwen's utilities give. Without an `area`, the picture is scaled as an image."""
    options, usual = item.options, _area(IMAGE_TOKENS, step)
    if "resized_height" in options:
        return _snap(Size(*(math.ceil(options[f"resized_{side}"]) for side in Size._fields)), step, usual)
    least, most = area or (options.get("min_pixels", usual.least), options.get("max_pixels", usual.most))
    # A cap below the floor removes the floor, which would scale the picture back above the cap.
    scaled = _snap(size, step, Area(least if least <= most else 0, most))
    # Rounding up to the floor can pass the cap too. Qwen allows that; we do if the floor is the item's.
    if "min_pixels" not in options and math.prod(scaled) > options.get("max_pixels", math.inf):
        return _just_under(size, step, most)
    return scaled


def _just_under(size: Size, step: int, most: float) -> Size:
    excess = math.sqrt(math.prod(size) / most)
    # A thin picture keeps one step across, and gives up length for it.
    height, width = (max(1, math.floor(min(side / excess / step, most / step**2))) for side in size)
    return Size(height * step, width * step)


def _area(tokens: tuple[int, int], side: int) -> Area:
    return Area(tokens[0] * side**2, tokens[1] * side**2)
