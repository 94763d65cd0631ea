"""Opens a video file, and reads chosen frames from it one at a time."""

from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import av
import numpy as np
import torch
from av.container import InputContainer
from PIL import Image
from torch import Tensor

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.image.ground import flattened
from qwen25_omni_neuron.inputs.image.hdr import tone_mapped
from qwen25_omni_neuron.inputs.image.sizes import Size, check_shape
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.refusals import undecodable, unusable
from qwen25_omni_neuron.inputs.sources.damage import early_end_warnings
from qwen25_omni_neuron.inputs.sources.opening import check_seconds, moving_pictures, open_container
from qwen25_omni_neuron.inputs.video.packets import PacketIndex, WholeDecode, decode_needed, index_packets
from qwen25_omni_neuron.inputs.video.sampling import FPS, Timeline, Video

_FASTEST_RATE = 240.0  # frames a second


@dataclass(frozen=True)
class _View:
    """The size and orientation in which a player shows the first frame.

    Later frames are scaled to match, since a recorded call can change size midway.
    """

    stored: Size
    stretch: float  # a pixel's width over its height
    transposed: bool
    flips: tuple[int, ...]

    @property
    def size(self) -> Size:
        height, width = self.stored.height, round(self.stored.width * self.stretch)
        return Size(width, height) if self.transposed else Size(height, width)

    def pixels(self, frame: av.VideoFrame) -> Tensor:
        frame, (height, width) = tone_mapped(frame), self.stored
        has_alpha = frame.format.has_palette or any(each.is_alpha for each in frame.format.components)
        pixels = frame.to_ndarray(format="rgba" if has_alpha else "rgb24", width=width, height=height)
        if has_alpha:
            pixels = np.asarray(flattened(Image.fromarray(pixels)))
        upright = np.flip(pixels.swapaxes(0, 1) if self.transposed else pixels, self.flips)
        return torch.from_numpy(upright.copy()).permute(2, 0, 1)


def open_video(item: MediaItem) -> Video | None:
    """Finds a video file's size and timing, or returns None if it holds only sound.

    Frames are decoded later, once they are chosen.
    """
    with open_container(item) as container:
        has_sound = bool(container.streams.audio)
        if has_sound and not moving_pictures(container):
            return None
        stream, tracks = _picture_track(item, container), len(moving_pictures(container))
        frames = WholeDecode(item, container, stream)
        first = next(iter(frames), None)
        if first is None and has_sound and not frames.packets:  # recorded with the camera off
            return None
        if first is None:
            raise _no_frames(item, stream)
        # Frames that are lost at the start keep their time, or the sound would lag.
        view, first_stamp = _view(stream, first), stream.start_time if frames.damaged else first.pts
    check_shape(item, view.size)

    # Headers miscount frames, or do not count them.
    with _open(item) as (container, stream):
        index = index_packets(item, container, stream, first_stamp)
        if index:
            timeline = _indexed_timeline(stream, index)
            warnings = early_end_warnings(item, container, index.end_seconds)
    if not index:
        timeline, warnings = _decoded_timeline(item)
    check_seconds(item, timeline.ticks / timeline.rate)
    if tracks > 1:
        warnings += (f"The {item.name} has {tracks} picture tracks, and only the default one is seen.",)
    found: list[str] = []
    read = partial(_read, item, index, view, found.append)
    return Video(timeline, view.size, read, has_sound, warnings, read_warnings=found)


@contextmanager
def _open(item: MediaItem) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    with open_container(item) as container:
        yield container, _picture_track(item, container)


def _picture_track(item: MediaItem, container: InputContainer) -> av.VideoStream:
    streams = moving_pictures(container)
    if not streams:
        raise unusable(item, "has no pictures in it", "Give a video file, such as an MP4")
    if streams[0].codec_context is None:
        raise unusable(item, "uses a codec that cannot be decoded", "Convert it to H.264")
    return streams[0]


def _no_frames(item: MediaItem, stream: av.VideoStream) -> InputError:
    if stream.codec_context.width:
        return undecodable(item, "it has no readable frames")
    # Some of FFmpeg's decoders forget a size that is past the limit.
    cause = f"has no frames of a stated size within the limit of {limits.MAX_PIXELS:,} pixels"
    return unusable(item, cause, "Check that it is complete, or scale it down")


def _view(stream: av.VideoStream, frame: av.VideoFrame) -> _View:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    xx, xy, _, yx, yy = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    transposed = abs(xy) > abs(xx)
    flips = tuple(axis for axis, sign in enumerate((xy, yx) if transposed else (yy, xx)) if sign < 0)
    return _View(Size(frame.height, frame.width), float(stream.sample_aspect_ratio or 1), transposed, flips)


def _timeline_of(times: np.ndarray, last_seconds: float, stated_rate: float) -> Timeline:
    """Fits even ticks to the frames' `times`, which rise from 0. The last frame lasts `last_seconds`."""
    count = len(times)
    for rate in (stated_rate, round((count - 1) / times[-1], 6) if count > 1 else FPS):
        if rate and np.abs(times * rate - np.arange(count)).max() < 0.5 and last_seconds * rate < 2:
            return Timeline(count, float(rate))
    # A screen capture holds a frame while nothing moves, so its short gaps show the rate of recording.
    gap = float(np.quantile(np.diff(times), 0.1, method="lower")) if count > 1 else last_seconds
    rate = min(max(round(1 / gap, 3), FPS), _FASTEST_RATE)
    return Timeline(max(1, round((times[-1] + (last_seconds or gap)) * rate)), rate, times.tolist())


def _indexed_timeline(stream: av.VideoStream, index: PacketIndex) -> Timeline:
    unit = float(stream.time_base or 1)
    times = index.stamps[index.shown] * unit
    return _timeline_of(times - times[0], index.last_duration * unit, float(stream.average_rate or 0))


def _decoded_timeline(item: MediaItem) -> tuple[Timeline, tuple[str, ...]]:
    with _open(item) as (container, stream):
        stamps, last_duration = array("d"), 0
        frames = WholeDecode(item, container, stream)
        for frame in frames:
            stamps.append(np.nan if frame.pts is None else frame.pts)
            last_duration = frame.duration
        warnings = frames.warnings()
        unit, rate = float(stream.time_base or 1), float(stream.average_rate or stream.guessed_rate or FPS)
    times = np.array(stamps) * unit
    if np.isnan(times).any() or (np.diff(times) <= 0).any():  # a bare stream, or files joined end to end
        return Timeline(len(times), rate), warnings
    return _timeline_of(times - times[0], last_duration * unit, rate), warnings


def _read(
    item: MediaItem,
    index: PacketIndex | None,
    view: _View,
    warn: Callable[[str], None],
    frames: Sequence[int],
) -> Iterator[Tensor]:
    wanted = deque(index.stamps[index.shown[list(frames)]].tolist() if index else frames)
    if index:
        yield from map(view.pixels, _skipping(item, index.needed(frames), wanted))
    if wanted:
        yield from map(view.pixels, _in_order(item, wanted, index is not None, warn))


def _skipping(item: MediaItem, needed: np.ndarray, wanted: deque[int]) -> Iterator[av.VideoFrame]:
    """Yields the frames at the `wanted` stamps, removing each. Stops early if a frame is not found."""
    with _open(item) as (container, stream):
        stream.codec_context.thread_type = "AUTO"
        for frame in decode_needed(container, stream, needed):
            while wanted and frame.pts == wanted[0]:
                wanted.popleft()
                yield frame
            if not wanted or frame.pts is None or frame.pts > wanted[0]:
                return


def _in_order(
    item: MediaItem, wanted: deque[int], by_stamp: bool, warn: Callable[[str], None]
) -> Iterator[av.VideoFrame]:
    """Decodes from the start, and gives the frame on screen at each stamp or frame number."""
    with _open(item) as (container, stream):
        frames, previous = WholeDecode(item, container, stream), None
        for number, frame in enumerate(frames):
            now = (frame.pts or 0) if by_stamp else number
            while wanted and wanted[0] <= now:
                yield frame if wanted.popleft() == now else previous or frame
            if not wanted:
                break
            previous = frame
        if by_stamp:  # otherwise the damage was found when the frames were counted
            for warning in frames.warnings():
                warn(warning)
        for _ in wanted:
            if previous is None or not frames.damaged:
                raise undecodable(item, "its last frames are missing")
            yield previous
