"""A video given as its frames: a list of images, or an array with one frame in each row."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.image.reading import read_image, scaled_pixels, size_of
from qwen25_omni_neuron.inputs.image.sizes import Sizer
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.refusals import past_limit, unusable
from qwen25_omni_neuron.inputs.sources.opening import check_seconds
from qwen25_omni_neuron.inputs.video.sampling import FPS, Timeline, Video


def is_frame_list(item: MediaItem) -> bool:
    """Whether a video is given as its frames, and not as a file."""
    return isinstance(item.source, list | tuple | np.ndarray | Tensor)


def open_frame_list(item: MediaItem, sizer: Sizer) -> Video:
    """Checks the frames, and returns them as a video."""
    _check_count(item)
    timeline = Timeline(len(item.source), item.options.get("sample_fps", FPS))
    check_seconds(item, timeline.ticks / timeline.rate)
    sources = item.source if isinstance(item.source, list | tuple) else _rows(item)
    frames = [
        replace(item, modality="image", source=source, place=f"{item.place}.video[{index}]")
        for index, source in enumerate(sources)
    ]
    # Each frame is decoded again when it is needed, so that only one is ever held at full size.
    sizes = dict.fromkeys(size_of(read_image(frame)) for frame in frames)
    size, *others = {sizer.listed_frame(item, each) for each in sizes}
    if others:
        examples = ", ".join(map(str, list(sizes)[:4]))
        cure = "Scale them to one size, or set resized_height and resized_width"
        raise unusable(item, f"has frames of different sizes ({examples})", cure)

    def read(chosen: Sequence[int]) -> Iterator[Tensor]:
        return (scaled_pixels(read_image(frames[index]), size) for index in chosen)

    return Video(timeline, size, read, listed=True)


def _check_count(item: MediaItem) -> None:
    source = item.source
    if not isinstance(source, list | tuple) and source.ndim != 4:
        cure = "Give the shape [frames, height, width, 3] or [frames, 3, height, width]"
        raise unusable(item, f"is an array with the shape {tuple(source.shape)}", cure)
    if len(source) == 0:
        raise unusable(item, "has no frames", "Give at least one")
    if len(source) > limits.MAX_FRAMES:
        raise past_limit(item, f"has {len(source):,} frames", f"Give at most {limits.MAX_FRAMES:,}")


def _rows(item: MediaItem) -> Sequence[Any]:
    """Splits an array into frames. Floats run to 1 or to 255, which only the whole array can tell."""
    array = item.source
    is_float = array.is_floating_point() if isinstance(array, Tensor) else array.dtype.kind == "f"
    if not is_float or 0 in array.shape:
        return list(array)
    rows = (row.detach().float().cpu().numpy() if isinstance(row, Tensor) else row for row in array)
    least, most = array.min().item(), array.max().item()
    if not 0 <= least <= most <= 255:
        cure = "Give pixels from 0 to 1 or from 0 to 255, not normalised"
        raise unusable(item, f"has values from {least:g} to {most:g}", cure)
    scale = 255 if most <= 1 else 1
    return [np.rint(row * scale).astype(np.uint8) for row in rows]
