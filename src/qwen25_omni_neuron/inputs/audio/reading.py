"""Reads a clip or a video's sound track as mono float32 samples at 16 kHz."""

import math
import os
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import av
import numpy as np
import soxr
import torch
from av.container import InputContainer

from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.messages.parsing import Item
from qwen25_omni_neuron.inputs.refusals import bad_option, past_limit, undecodable, unusable
from qwen25_omni_neuron.inputs.sources.opening import (
    check_seconds,
    moving_pictures,
    open_container,
    open_file,
)

SAMPLE_RATE = 16000

_BLOCK = 2**16  # samples handled at a time
_UNKNOWN_WAV_BYTES = 0x7F000000  # a recorder that writes to a pipe states about 2 or 4 GiB
_LOUDEST = 64  # floats overshoot 1 a little; far more means that they hold integers
_INTEGERS = {"uint8": (128, 2**7), "int16": (0, 2**15), "int32": (0, 2**31)}  # silence and full scale
_ROUNDING, _GAP = 0.002, 0.04  # seconds: the error of a time stamp, and the least gap that is filled


class _Piece(NamedTuple):
    rate: int
    time: float  # of the first sample, in seconds
    samples: np.ndarray  # mono


def read_audio(item: Item) -> np.ndarray:
    """Returns the item's sound. A video's starts at `video_start`, and is empty if it ends before that."""
    start, end = _window(item)
    if isinstance(item.source, np.ndarray | torch.Tensor):
        return _assemble(item, _from_array(item, item.source, start, end), start, end)
    if "sample_rate" in item.options:
        raise bad_option(item, "is a file, which has its own rate", "Remove sample_rate")
    with open_container(item) as container:
        _check_has_sound(item, container)
        _check_length(item, min(end, _stated_seconds(container)) - start)
        return _assemble(item, _decode(item, container), start, end)


def read_blocks(item: Item) -> Iterator[np.ndarray]:
    """Yields a whole file's sound a little at a time, so MAX_AUDIO_SECONDS does not apply."""
    with open_container(item) as container:
        _check_has_sound(item, container)
        yield from _blocks(item, _decode(item, container), 0, math.inf)


def audio_warnings(item: Item) -> tuple[str, ...]:
    """Warns of a WAV that is shorter than its header says, which FFmpeg reads without complaint."""
    if isinstance(item.source, np.ndarray | torch.Tensor):
        return ()
    with open_file(item) as file:
        header, size = file.read(12), file.seek(0, os.SEEK_END)
    stated = int.from_bytes(header[4:8], "little")
    if header[:4] + header[8:] != b"RIFFWAVE" or not size < stated < _UNKNOWN_WAV_BYTES:
        return ()
    return (
        f"The {item.name} has only {size:,} of its {stated + 8:,} bytes, so its end is lost. Copy it again.",
    )


def _window(item: Item) -> tuple[float, float]:
    first, last = f"{item.modality}_start", f"{item.modality}_end"
    start, end = float(item.options.get(first, 0)), float(item.options.get(last, math.inf))
    if end <= start:
        raise bad_option(item, f"has {first}={start:g} and {last}={end:g}", "Put the end after the start")
    return start, end


def _from_array(item: Item, array: np.ndarray | torch.Tensor, start: float, end: float) -> Iterator[_Piece]:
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
    rate = round(item.options.get("sample_rate", SAMPLE_RATE))
    _check_format(item, rate, array.shape[1])
    _check_length(item, min(end, len(array) / rate) - start)
    for index in range(0, len(array), _BLOCK):
        yield _Piece(rate, index / rate, _mono(array[index : index + _BLOCK]))


def _decode(item: Item, container: InputContainer) -> Iterator[_Piece]:
    origin = _picture_origin(container) if item.modality == "video" else None
    time, slack = 0.0, _ROUNDING
    for frame in _frames(item, container):
        rate = frame.sample_rate
        if origin is not None and frame.time is not None:
            late = frame.time - origin - time
            if late > slack:
                check_seconds(item, time + late)
                yield from _silence(rate, time, round(late * rate))
            # Later stamps that go back come from joined files, whose sound must not be lost.
            if late > slack or (slack == _ROUNDING and late < -slack):
                time += round(late * rate) / rate
            slack = _GAP
        yield _Piece(rate, time, _mono(frame.to_ndarray().reshape(frame.samples, -1)))
        time += frame.samples / rate
        check_seconds(item, time)
    stated = _stated_seconds(container)
    if item.modality == "audio" and time < 0.99 * stated - 0.25 and _states_length(container):
        raise undecodable(item, f"it ends after {time:.1f} s of its {stated:.1f} s")


def _frames(item: Item, container: InputContainer) -> Iterator[av.AudioFrame]:
    # Qwen's utilities take a video's sound through 16-bit samples.
    sample_format = "s16" if item.modality == "video" else "flt"
    # A broadcast or a joined file can change its format midway.
    runs = groupby(container.decode(audio=0), lambda f: (f.sample_rate, f.layout.name, f.format.name))
    for _, frames in runs:
        converter = av.AudioResampler(format=sample_format)
        for frame in frames:
            _check_format(item, frame.sample_rate, frame.layout.nb_channels)
            yield from converter.resample(frame)


def _silence(rate: int, time: float, count: int) -> Iterator[_Piece]:
    for index in range(0, count, _BLOCK):
        yield _Piece(rate, time + index / rate, np.zeros(min(_BLOCK, count - index), np.float32))


def _picture_origin(container: InputContainer) -> float:
    stream = (moving_pictures(container) or container.streams.audio)[0]
    return float((stream.start_time or 0) * (stream.time_base or 0))


def _stated_seconds(container: InputContainer) -> float:
    stream = container.streams.audio[0]
    return float((stream.duration or 0) * (stream.time_base or 0))


def _states_length(container: InputContainer) -> bool:
    """Whether the stated length is reliable. Most formats guess, and a screen capture's sound has gaps."""
    return container.format.name.split(",")[0] in ("flac", "mov") and not moving_pictures(container)


def _mono(samples: np.ndarray) -> np.ndarray:
    """Averages [samples, channels] into floats from -1 to 1."""
    silence, full_scale = _INTEGERS.get(samples.dtype.name, (0, 1))
    return (samples.astype(np.float32).mean(axis=1) - silence) / full_scale


def _assemble(item: Item, pieces: Iterable[_Piece], start: float, end: float) -> np.ndarray:
    blocks, count = [np.zeros(0, np.float32)], 0
    for block in _blocks(item, pieces, start, end):
        blocks.append(block)
        count += len(block)
        _check_length(item, count / SAMPLE_RATE)
    return np.concatenate(blocks)


def _blocks(item: Item, pieces: Iterable[_Piece], start: float, end: float) -> Iterator[np.ndarray]:
    for rate, run in groupby(_cut(item, pieces, start, end), lambda piece: piece.rate):
        yield from _resample((piece.samples for piece in run), rate)


def _cut(item: Item, pieces: Iterable[_Piece], start: float, end: float) -> Iterator[_Piece]:
    """Keeps the samples from `start` to `end`, rounded as Qwen's utilities do for files and for arrays."""
    is_array = isinstance(item.source, np.ndarray | torch.Tensor)
    reached = 0.0
    for rate, time, samples in pieces:
        offset, first = round(time * rate), int(min(start, 1e9) * rate)
        last = int(min(end, 1e9) * rate) if is_array else first + int(min(end - start, 1e9) * rate)
        if offset >= last:
            return
        reached = time + len(samples) / rate
        kept = samples[max(0, first - offset) : last - offset]
        if len(kept):
            _check_level(item, kept)
            yield _Piece(rate, max(time, start), kept)
    if item.modality == "audio" and start > 0 and start >= reached:
        raise unusable(item, f"ends at {reached:g} s, before audio_start={start:g}", "Give an earlier start")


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


def _check_has_sound(item: Item, container: InputContainer) -> None:
    if not container.streams.audio:
        raise unusable(item, "has no sound in it", "Give an audio file, such as a WAV or MP3")
    if container.streams.audio[0].codec_context is None:
        raise unusable(item, "has sound in an unknown encoding", "Convert it to WAV, MP3 or AAC")


def _check_level(item: Item, samples: np.ndarray) -> None:
    peak = float(np.abs(samples).max())
    if not math.isfinite(peak):
        raise unusable(item, "has samples that are NaN or infinite", "Remove them")
    if peak > _LOUDEST:
        raise unusable(item, f"has samples as large as {peak:g}", "Scale them to lie from -1 to 1")


def _check_format(item: Item, rate: int, channels: int) -> None:
    if not limits.MIN_SAMPLE_RATE <= rate <= limits.MAX_SAMPLE_RATE:
        cure = f"Give a rate from {limits.MIN_SAMPLE_RATE:,} to {limits.MAX_SAMPLE_RATE:,} Hz"
        raise past_limit(item, f"is sampled at {rate:,} Hz", cure)
    if channels > limits.MAX_CHANNELS:
        cause = f"has {channels:,} channels, past the limit of {limits.MAX_CHANNELS}"
        raise past_limit(item, cause, "Give the samples of one mono or stereo clip")


def _check_length(item: Item, seconds: float) -> None:
    if seconds > limits.MAX_AUDIO_SECONDS:
        cause = f"has more sound than the limit of {limits.MAX_AUDIO_SECONDS:,} s"
        raise past_limit(item, cause, f"Choose a part with {item.modality}_start and {item.modality}_end")
