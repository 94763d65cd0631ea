"""Chooses a video's frames, as Qwen's utilities do."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.image.sizes import SIZE_OPTIONS, Size
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.refusals import bad_option, past_limit

FPS = 2.0  # Qwen's rate of sampling
MIN_FRAMES, MAX_FRAMES = 4, 768
RATE_OPTIONS = ("fps", "min_frames", "max_frames")
FRAME_OPTIONS = ("nframes", *RATE_OPTIONS)
# Ever cheaper samplings of a video that overflows the context, as (frames, tokens for each pair of frames).
# Detail goes first, down to Qwen's floor, then frames, then the floor itself. The steps are coarse so that
# a follow-up turn, with a little less room, usually gets the same frames and can reuse its cache.
SHRINK_STEPS = (
    *((768, tokens) for tokens in (512, 384, 256, 192, 128)),
    *((frames, 128) for frames in (512, 384, 256, 192, 128, 96, 64, 48, 32, 24, 16)),
    *((frames, 64) for frames in (16, 12, 8, 6, 4)),
    (4, 32),
)


@dataclass(frozen=True)
class Timeline:
    """Even ticks over a video's length. At a steady frame rate, each tick is a frame.

    A variable frame rate is thus sampled by time. Qwen's utilities go by frame number, which skips the pauses
    in a screen capture.
    """

    ticks: int
    rate: float
    times: Sequence[float] = ()  # when each frame appears, where the rate varies

    def frame_at(self, tick: int) -> int:
        """The number of the frame that is on screen at this tick."""
        return bisect_right(self.times, (tick + 0.5) / self.rate) - 1 if self.times else tick


@dataclass(frozen=True)
class Video:
    """An opened video, from a file or a list, before any frames are chosen from it."""

    timeline: Timeline
    size: Size  # upright
    read: Callable[[Sequence[int]], Iterator[Tensor]]  # ascending frame numbers to [3, height, width] uint8
    has_sound: bool = False
    warnings: tuple[str, ...] = ()
    listed: bool = False  # the caller gave the frames, so all are used
    read_warnings: list[str] = field(default_factory=list)  # of damage that only `read` finds


def sample(item: MediaItem, video: Video) -> tuple[list[int], float]:
    """Returns the numbers of the frames to take, which come in pairs, and how many that is a second."""
    timeline = video.timeline
    if video.listed:
        reason = "A list of frames is used whole, at its sample_fps"
        _refuse(item, (*FRAME_OPTIONS, "video_start", "video_end"), reason)
        return [*range(timeline.ticks), *[timeline.ticks - 1] * (timeline.ticks % 2)], timeline.rate
    _refuse(item, ("sample_fps",), "A file has its own rate; fps says how often to sample it")
    ticks = _window(item, timeline)
    total = len(ticks)
    count = _exact_count(item, total) if "nframes" in item.options else _count(item, total, timeline.rate)
    if count > limits.MAX_FRAMES:
        raise past_limit(item, f"asks for {count:,} frames", f"Ask for at most {limits.MAX_FRAMES:,}")
    chosen = torch.linspace(ticks[0], ticks[-1], count).round().long().tolist()
    return [timeline.frame_at(tick) for tick in chosen], count / total * timeline.rate


def limited(item: MediaItem, max_frames: int, max_pixels: int) -> MediaItem:
    """Returns the item with these two options set. A size that the caller chose is kept."""
    size = {"max_pixels": max_pixels} if item.options.keys().isdisjoint(SIZE_OPTIONS) else {}
    return replace(item, options={**item.options, "max_frames": max_frames, **size})


def _window(item: MediaItem, timeline: Timeline) -> range:
    start, end = item.options.get("video_start", 0), item.options.get("video_end", math.inf)
    seconds = timeline.ticks / timeline.rate
    if start >= min(end, seconds):
        cause = f"has a video_start of {start:g} s, but ends at {min(end, seconds):g} s"
        raise bad_option(item, cause, "Start before the end")
    last = min(math.floor(min(end, seconds + 1) * timeline.rate), timeline.ticks - 1)
    # A window between two frames gets the one that is on screen.
    return range(min(math.ceil(start * timeline.rate), last), last + 1)


def _exact_count(item: MediaItem, total: int) -> int:
    _refuse(item, RATE_OPTIONS, "nframes already says how many frames to take")
    wanted = item.options["nframes"]
    if wanted > total + total % 2:
        raise bad_option(item, f"has {total:,} frames, fewer than nframes={wanted:g}", "Use max_frames")
    return max(2, round(wanted / 2) * 2)


def _count(item: MediaItem, total: int, rate: float) -> int:
    options = item.options
    least, most = options.get("min_frames", MIN_FRAMES), options.get("max_frames", MAX_FRAMES)
    if "min_frames" in options and least > most:
        raise bad_option(item, f"has a min_frames above its max_frames of {most:g}", "Raise max_frames")
    wanted = max(total / rate * options.get("fps", FPS), math.ceil(least / 2) * 2)
    return max(2, int(min(wanted, most, total)) // 2 * 2)


def _refuse(item: MediaItem, keys: tuple[str, ...], reason: str) -> None:
    for key in keys:
        if key in item.options:
            raise bad_option(item, f"cannot take {key}. {reason}", "Remove it")
