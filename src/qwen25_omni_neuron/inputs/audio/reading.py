"""Reads a clip or a video's sound track as mono float32 samples at 16 kHz."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import soxr
import torch

from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.audio import wav
from qwen25_omni_neuron.inputs.audio.channels import mono
from qwen25_omni_neuron.inputs.audio.timeline import (
    BLOCK,
    TimedSound,
    check_format,
    read_track,
    stated_seconds,
)
from qwen25_omni_neuron.inputs.audio.tracks import check_track, sound_track, track_warnings
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.refusals import bad_option, past_limit, unusable
from qwen25_omni_neuron.inputs.sources.damage import damage_warning
from qwen25_omni_neuron.inputs.sources.opening import open_container, open_file

SAMPLE_RATE = 16000
TOKENS_A_SECOND = 25  # what a second of sound takes of a prompt

_LOUDEST = 64  # floats overshoot 1 a little; far more means that they hold integers
_INTEGERS = {"uint8": (128, 2**7), "int16": (0, 2**15), "int32": (0, 2**31)}  # silence and full scale


@dataclass
class Losses:
    """Warnings about the sound that was left out: damaged parts, and unused tracks."""

    damage: list[str] = field(default_factory=list)
    tracks: list[str] = field(default_factory=list)

    @property
    def warnings(self) -> list[str]:
        """All of them."""
        return self.tracks + self.damage


def read_audio(item: MediaItem, losses: Losses | None = None, seconds: float = math.inf) -> np.ndarray:
    """Returns up to `seconds` of the item's sound. A video's is empty if it ends before `video_start`."""
    kept, count = [np.zeros(0, np.float32)], 0
    for block in read_blocks(item, losses, seconds, limits.MAX_AUDIO_SECONDS):
        kept.append(block)
        count += len(block)
        _check_length(item, count / SAMPLE_RATE, limits.MAX_AUDIO_SECONDS)
    return np.concatenate(kept)


def read_blocks(
    item: MediaItem, losses: Losses | None = None, seconds: float = math.inf, limit: int = limits.MAX_SECONDS
) -> Iterator[np.ndarray]:
    """Yields the item's sound in blocks. Refuses it at once if its stated length passes `limit` seconds."""
    losses, (start, end) = losses or Losses(), _window(item)
    end = min(end, start + seconds)
    sounds = _sounds(item, losses, lambda stated: _check_length(item, min(end, stated) - start, limit))
    used = _count_loss(item, _cut(item, sounds, start, end), losses)
    for rate, run in groupby(used, lambda sound: sound.rate):
        yield from _resample((mono(block, rate) for block in _in_blocks(item, run)), rate)


def _window(item: MediaItem) -> tuple[float, float]:
    first, last = f"{item.modality}_start", f"{item.modality}_end"
    start, end = float(item.options.get(first, 0)), float(item.options.get(last, math.inf))
    if end <= start:
        raise bad_option(item, f"has {first}={start:g} and {last}={end:g}", "Put the end after the start")
    return start, end


def _sounds(item: MediaItem, losses: Losses, check_length: Callable[[float], None]) -> Iterator[TimedSound]:
    source = item.source
    if isinstance(source, np.ndarray | torch.Tensor):
        yield from _from_array(item, source, item.options.get("sample_rate", SAMPLE_RATE), check_length)
        return
    if "sample_rate" in item.options:
        raise bad_option(item, "is a file, which has its own rate", "Remove sample_rate")
    if hasattr(source, "get_all_samples"):  # torchcodec's AudioDecoder, which `datasets` gives
        decoded = source.get_all_samples()
        yield from _from_array(item, decoded.data, decoded.sample_rate, check_length)
        return
    with open_file(item) as file:
        big_endian = wav.is_big_endian(file)
        losses.damage += wav.cut_warnings(item, file)
    if big_endian:
        check_track(item, 1)
        yield from wav.read_big_endian(item)
        return
    with open_container(item) as container:
        track = sound_track(item, container)
        check_length(stated_seconds(track))
        losses.tracks += track_warnings(item, container, track)
        yield from read_track(item, container, track, losses.damage)


def _from_array(
    item: MediaItem, array: np.ndarray | torch.Tensor, rate: float, check_length: Callable[[float], None]
) -> Iterator[TimedSound]:
    check_track(item, 1)
    if isinstance(array, torch.Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    if array.ndim not in (1, 2) or not (array.dtype.kind == "f" or array.dtype.name in _INTEGERS):
        cause = f"is an array of {array.dtype} with the shape {array.shape}"
        raise unusable(item, cause, "Give one or two axes of floats from -1 to 1, or of int16")
    if array.size == 0:
        return
    if array.ndim == 1:
        array = array[:, None]
    elif array.shape[0] < array.shape[1]:
        array = array.T
    rate = round(rate)
    check_format(item, rate, array.shape[1])
    check_length(len(array) / rate)
    for index in range(0, len(array), BLOCK):
        yield TimedSound(rate, index / rate, array[index : index + BLOCK])


def _cut(item: MediaItem, sounds: Iterable[TimedSound], start: float, end: float) -> Iterator[TimedSound]:
    """Keeps the samples from `start` to `end`, rounded as Qwen's utilities do for files and for arrays."""
    is_array = isinstance(item.source, np.ndarray | torch.Tensor)
    reached = 0.0
    for rate, time, samples, lost in sounds:
        offset, first = round(time * rate), int(min(start, 1e9) * rate)
        last = int(min(end, 1e9) * rate) if is_array else first + int(min(end - start, 1e9) * rate)
        if offset >= last:
            return
        reached = time + len(samples) / rate
        kept = samples[max(0, first - offset) : last - offset]
        if len(kept):
            yield TimedSound(rate, max(time, start), kept, lost)
    if item.modality == "audio" and start > 0 and start >= reached:
        raise unusable(item, f"ends at {reached:g} s, before audio_start={start:g}", "Give an earlier start")


def _count_loss(item: MediaItem, sounds: Iterable[TimedSound], losses: Losses) -> Iterator[TimedSound]:
    """Yields the sounds unchanged, then warns of lost sound, or refuses the item if over half is lost."""
    lost = total = 0.0
    for sound in sounds:
        seconds = len(sound.samples) / sound.rate
        lost, total = lost + sound.lost * seconds, total + seconds
        yield sound
    if lost:
        amount = f"{lost:.2f} s of its {total:.2f} s of sound"
        losses.damage.append(damage_warning(item, lost, total, amount, "silence fills the gap"))


def _in_blocks(item: MediaItem, sounds: Iterable[TimedSound]) -> Iterator[np.ndarray]:
    """Joins frames into blocks of floats, since a frame is too short to tell whether its channels cancel."""
    for _, run in groupby((each.samples for each in sounds), lambda each: (each.shape[1], each.dtype)):
        held, count = [], 0
        for samples in run:
            held.append(samples)
            if (count := count + len(samples)) >= BLOCK:
                yield _floats(item, np.concatenate(held))
                held, count = [], 0
        if held:
            yield _floats(item, np.concatenate(held))


def _floats(item: MediaItem, samples: np.ndarray) -> np.ndarray:
    silence, full_scale = _INTEGERS.get(samples.dtype.name, (0, 1))
    floats = (samples.astype(np.float32) - silence) / full_scale
    peak = float(np.abs(floats).max())
    if not math.isfinite(peak):
        raise unusable(item, "has samples that are NaN or infinite", "Remove them")
    if peak > _LOUDEST:
        raise unusable(item, f"has samples as large as {peak:g}", "Scale them to lie from -1 to 1")
    return floats


def _resample(blocks: Iterable[np.ndarray], rate: int) -> Iterator[np.ndarray]:
    """Resamples to 16 kHz with the filter and the output length of librosa, which Qwen's utilities call."""
    if rate == SAMPLE_RATE:
        yield from blocks
        return
    resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1, quality="HQ")
    taken = given = 0
    for block in blocks:
        resampled = resampler.resample_chunk(block)
        taken, given = taken + len(block), given + len(resampled)
        yield resampled
    missing = math.ceil(taken * (SAMPLE_RATE / rate)) - given
    tail = resampler.resample_chunk(np.zeros(0, np.float32), last=True)[:missing]
    yield np.pad(tail, (0, missing - len(tail)))


def _check_length(item: MediaItem, seconds: float, limit: int) -> None:
    if seconds > limit:
        cause = f"has more sound than the limit of {limit:,} s"
        raise past_limit(item, cause, f"Choose a part with {item.modality}_start and {item.modality}_end")
