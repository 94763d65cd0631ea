"""Chooses a video's frames as Qwen's utilities do, and reads them one at a time."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import av
import numpy as np
import torch
from av.container import InputContainer
from torch import Tensor

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.image import IMAGE_TOKENS, read_image, scaled_pixels, size_of
from qwen25_omni_neuron.inputs.messages import Item
from qwen25_omni_neuron.inputs.sizes import Area, Size, check_shape, snap
from qwen25_omni_neuron.inputs.sources import open_container, undecodable, unusable

FPS = 2.0
MIN_FRAMES, MAX_FRAMES = 4, 768
FRAME_TOKENS = (128, 768)  # the least and the most that Qwen gives a pair of frames
VIDEO_TOKENS = 115_200  # the most that it gives all pairs together


@dataclass(frozen=True)
class Video:
    """The frames chosen from a video."""

    count: int  # even
    size: Size
    fps: float  # the rate really sampled
    has_sound: bool
    frames: Callable[[], Iterator[Tensor]]  # each [3, height, width] uint8


def open_video(item: Item, token_side: int) -> Video:
    if isinstance(item.source, list | tuple):
        _refuse_options(item, ("fps", "max_frames"), "A list of frames is used whole, at its sample_fps.")
        return _from_frames(item, token_side)
    _refuse_options(item, ("sample_fps",), "A file has its own rate; fps says how often to sample it.")
    return _from_file(item)


def pair_tokens(frames: int) -> tuple[float, float]:
    """The least and the most tokens for each pair, in a video of so many frames."""
    least, most = FRAME_TOKENS
    return least, max(min(most, VIDEO_TOKENS / frames * 2), least * 1.05)


def _from_file(item: Item) -> Video:
    with open_container(item) as container:
        # Headers miscount frames, or do not count them, so we decode to learn the number.
        frames = _decode(item, container)
        first = next(frames, None)
        stream = container.streams.video[0]
        rate = float(stream.average_rate or stream.guessed_rate or 0)
        if first is None or not rate:
            raise undecodable(item, "it has no frames or no frame rate")
        size = Size(*_pixels(first, first).shape[1:])
        total = 1 + sum(1 for _ in frames)
        has_sound = bool(container.streams.audio)
    check_shape(item, size)
    wanted = max(total / rate * item.options.get("fps", FPS), MIN_FRAMES)
    count = max(2, int(min(wanted, item.options.get("max_frames", MAX_FRAMES), total)) // 2 * 2)
    chosen = torch.linspace(0, total - 1, count).round().long().tolist()
    return Video(count, size, count / total * rate, has_sound, partial(_read, item, chosen))


def _read(item: Item, chosen: list[int]) -> Iterator[Tensor]:
    remaining, first = Counter(chosen), None
    with open_container(item) as container:
        for index, frame in enumerate(_decode(item, container)):
            first = first or frame
            for _ in range(remaining.pop(index, 0)):
                yield _pixels(frame, first)
    if remaining:
        raise undecodable(item, "it changed while it was being read")


def _decode(item: Item, container: InputContainer) -> Iterator[av.VideoFrame]:
    if not container.streams.video:
        raise unusable(item, "has no pictures in it", "If it is sound alone, give it as an audio item")
    return container.decode(video=0)


def _pixels(frame: av.VideoFrame, first: av.VideoFrame) -> Tensor:
    """The frame upright, at the first one's size: a recorded call can change size midway."""
    pixels = frame.to_ndarray(format="rgb24", width=first.width, height=first.height)
    return torch.from_numpy(np.rot90(pixels, round(first.rotation / 90)).copy()).permute(2, 0, 1)


def _from_frames(item: Item, token_side: int) -> Video:
    if not item.source:
        raise unusable(item, "is an empty list", "Give at least one frame")
    images = [
        read_image(replace(item, modality="image", source=frame, place=f"{item.place}.video[{index}]"))
        for index, frame in enumerate(item.source)
    ]
    # Qwen's utilities first round listed frames to twice a token's side.
    step = 2 * token_side
    area = Area(*(tokens * step**2 for tokens in IMAGE_TOKENS))
    size, *others = {snap(size_of(image), step, area) for image in images}
    if others:
        sizes = ", ".join(list(dict.fromkeys(str(size_of(image)) for image in images))[:4])
        raise unusable(item, f"has frames of different sizes ({sizes})", "Scale them to one size")
    images += images[-1:] * (len(images) % 2)
    fps = item.options.get("sample_fps", FPS)
    return Video(len(images), size, fps, False, lambda: (scaled_pixels(image, size) for image in images))


def _refuse_options(item: Item, keys: tuple[str, ...], reason: str) -> None:
    for key in keys:
        if key in item.options:
            raise InputError(f"Remove {key} from the {item.name}. {reason}", code="invalid_message")
