"""The sizes that pictures are scaled to."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from qwen25_omni_neuron.checkpoint.config import VisionConfig
from qwen25_omni_neuron.inputs.messages import Item
from qwen25_omni_neuron.inputs.sources import unusable

MAX_ASPECT_RATIO = 200


class Size(NamedTuple):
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
    """Qwen's flow scales twice: in its utilities, then in the processor. The two sizes seldom differ."""

    first: Size
    final: Size
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sizer:
    vision: VisionConfig
    max_patches: int

    @property
    def token_side(self) -> int:
        """Pixels along one side of a token."""
        return self.vision.patch_size * self.vision.spatial_merge_size

    def area(self, least_tokens: float, most_tokens: float) -> Area:
        return Area(least_tokens * self.token_side**2, most_tokens * self.token_side**2)

    def scaling(self, item: Item, size: Size, first_area: Area, final_area: Area) -> Scaling:
        first = snap(size, self.token_side, _capped(first_area, item))
        final = snap(first, self.token_side, _capped(final_area, item))
        if self._fits(final):
            return Scaling(first, final)
        smaller = self._shrink(final)
        warning = (
            f"The {item.name} was scaled down to {smaller} pixels, not {final}, to fit the largest vision "
            f"bucket of {self.max_patches:,} patches. Compile a larger one to keep the detail."
        )
        return Scaling(smaller, smaller, (warning,))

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


def check_shape(item: Item, size: Size) -> None:
    if min(size) == 0 or max(size) > MAX_ASPECT_RATIO * min(size):
        raise unusable(item, f"is {size} pixels, thinner than {MAX_ASPECT_RATIO}:1", "Crop or pad it")


def snap(size: Size, step: int, area: Area) -> Size:
    """The nearest size whose sides are multiples of `step`, scaled to bring its pixels within `area`."""
    pixels = size.height * size.width
    steps = [max(1, round(side / step)) for side in size]
    if math.prod(steps) * step**2 > area.most:
        excess = math.sqrt(pixels / area.most)
        steps = [max(1, math.floor(side / excess / step)) for side in size]
    elif math.prod(steps) * step**2 < area.least:
        shortfall = math.sqrt(area.least / pixels)
        steps = [math.ceil(side * shortfall / step) for side in size]
    return Size(steps[0] * step, steps[1] * step)


def _capped(area: Area, item: Item) -> Area:
    most = min(area.most, item.options.get("max_pixels", math.inf))
    # A cap below the floor removes the floor, which would scale the picture back above the cap.
    return Area(area.least if area.least <= most else 0, most)
