"""Chooses a video's frames, as Qwen's utilities do."""

import math
from dataclasses import dataclass

import torch

from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.image.sizes import bad_option
from qwen25_omni_neuron.inputs.messages.parsing import Item
from qwen25_omni_neuron.inputs.refusals import past_limit
from qwen25_omni_neuron.inputs.video.footage import FPS, Clock, Footage

MIN_FRAMES, MAX_FRAMES = 4, 768
RATE_OPTIONS = ("fps", "min_frames", "max_frames")
FRAME_OPTIONS = ("nframes", *RATE_OPTIONS)


@dataclass(frozen=True)
class Sampling:
    footage: Footage
    ticks: range
    count: int  # even
    fps: float  # the rate really sampled

    def frames(self) -> list[int]:
        if self.footage.listed:
            return [min(index, self.ticks[-1]) for index in range(self.count)]
        ticks = torch.linspace(self.ticks[0], self.ticks[-1], self.count).round().long()
        return [self.footage.clock.frame_at(tick) for tick in ticks.tolist()]


def sample(item: Item, footage: Footage) -> Sampling:
    clock = footage.clock
    if footage.listed:
        reason = "A list of frames is used whole, at its sample_fps"
        _refuse(item, (*FRAME_OPTIONS, "video_start", "video_end"), reason)
        return Sampling(footage, range(clock.ticks), clock.ticks + clock.ticks % 2, clock.rate)
    _refuse(item, ("sample_fps",), "A file has its own rate; fps says how often to sample it")
    ticks = _window(item, clock)
    total = len(ticks)
    count = _exact_count(item, total) if "nframes" in item.options else _count(item, total, clock.rate)
    if count > limits.MAX_FRAMES:
        raise past_limit(item, f"asks for {count:,} frames", f"Ask for at most {limits.MAX_FRAMES:,}")
    return Sampling(footage, ticks, count, count / total * clock.rate)


def _window(item: Item, clock: Clock) -> range:
    start, end = item.options.get("video_start", 0), item.options.get("video_end", math.inf)
    seconds = clock.ticks / clock.rate
    if start >= min(end, seconds):
        cause = f"has a video_start of {start:g} s, but ends at {min(end, seconds):g} s"
        raise bad_option(item, cause, "Start before the end")
    last = min(math.floor(min(end, seconds + 1) * clock.rate), clock.ticks - 1)
    # A window between two frames gets the one that is on screen.
    return range(min(math.ceil(start * clock.rate), last), last + 1)


def _exact_count(item: Item, total: int) -> int:
    _refuse(item, RATE_OPTIONS, "nframes already says how many frames to take")
    wanted = item.options["nframes"]
    if wanted > total + total % 2:
        raise bad_option(item, f"has {total:,} frames, fewer than nframes={wanted:g}", "Use max_frames")
    return max(2, round(wanted / 2) * 2)


def _count(item: Item, total: int, rate: float) -> int:
    options = item.options
    least, most = options.get("min_frames", MIN_FRAMES), options.get("max_frames", MAX_FRAMES)
    if "min_frames" in options and least > most:
        raise bad_option(item, f"has a min_frames above its max_frames of {most:g}", "Raise max_frames")
    wanted = max(total / rate * options.get("fps", FPS), math.ceil(least / 2) * 2)
    return max(2, int(min(wanted, most, total)) // 2 * 2)


def _refuse(item: Item, keys: tuple[str, ...], reason: str) -> None:
    for key in keys:
        if key in item.options:
            raise bad_option(item, f"cannot take {key}. {reason}", "Remove it")
