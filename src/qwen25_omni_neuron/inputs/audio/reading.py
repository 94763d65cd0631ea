"""Reads a clip or a video's sound track as mono float32 samples at 16 kHz."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import av
import numpy as np
import soxr
import torch
from av.container import InputContainer

from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.audio.decoding import Gap, decode_track, is_big_endian_wav, sound_track
from qwen25_omni_neuron.inputs.messages.parsing import Item
from qwen25_omni_neuron.inputs.refusals import bad_option, past_limit, undecodable, unusable
from qwen25_omni_neuron.inputs.sources.damage import damage_warning
from qwen25_omni_neuron.inputs.sources.opening import (
    check_seconds,
    moving_pictures,
    open_container,
    open_file,
)

SAMPLE_RATE = 16000
TOKENS_A_SECOND = 25  # what a second of sound takes of a prompt

_BLOCK = 2**16  # samples handled at a time
_UNKNOWN_WAV_BYTES = 0x7F000000  # a recorder that writes to a pipe states about 2 or 4 GiB
_LOUDEST = 64  # floats overshoot 1 a little; far more means that they hold integers
_INTEGERS = {"uint8": (128, 2**7), "int16": (0, 2**15), "int32": (0, 2**31)}  # silence and full scale
_ROUNDING, _GAP = 0.002, 0.04  # seconds: the error of a time stamp, and the least gap that is filled


class _Piece(NamedTuple):
    rate: int
    time: float  # of the first sample, in seconds
    samples: np.ndarray  # mono
    lost: bool = False  # silence in place of sound that could not be decoded


def read_audio(item: Item, warn: Callable[[str], None] | None = None) -> np.ndarray:
    """Returns the item's sound, and tells `warn` of any that is lost.

    A video's starts at `video_start`, and is empty if it ends before that.
    """
    start, end = _window(item)
    if isinstance(item.source, np.ndarray | torch.Tensor):
        return _assemble(item, _blocks(item, _from_array(item, item.source, start, end), start, end, warn))
    if "sample_rate" in item.options:
        raise bad_option(item, "is a file, which has its own rate", "Remove sample_rate")
    big_endian = is_big_endian_wav(item)
    with open_container(item) as container:
        _check_length(item, min(end, _stated_seconds(sound_track(item, container))) - start)
        return _assemble(item, _blocks(item, _decode(item, container, big_endian), start, end, warn))


def read_blocks(item: Item, warn: Callable[[str], None] | None = None) -> Iterator[np.ndarray]:
    """Yields a whole file's sound a little at a time, so MAX_AUDIO_SECONDS does not apply."""
    big_endian = is_big_endian_wav(item)
    with open_container(item) as container:
        yield from _blocks(item, _decode(item, container, big_endian), 0, math.inf, warn)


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


def _decode(item: Item, container: InputContainer, big_endian: bool) -> Iterator[_Piece]:
    stream = sound_track(item, container)
    origin = _picture_origin(container, stream) if item.modality == "video" else None
    time, slack, rate = 0.0, _ROUNDING, stream.codec_context.sample_rate or SAMPLE_RATE
    lost_start = False
    for frame in _converted(item, decode_track(item, container, stream, big_endian)):
        if isinstance(frame, Gap) and origin is not None and time == 0:
            lost_start |= frame.lost  # the first good frame's stamp says how much of it was in the video
            continue
        if isinstance(frame, Gap):
            check_seconds(item, time + frame.seconds)
            _check_format(item, rate, 1)
            count = round(frame.seconds * rate)
            yield from _silence(rate, time, count, frame.lost)
            time += count / rate
            continue
        rate = frame.sample_rate
        if origin is not None and frame.time is not None:
            late = frame.time - origin - time
            if late > slack:
                check_seconds(item, time + late)
                yield from _silence(rate, time, round(late * rate), lost_start and time == 0)
            # Later stamps that go back come from joined files, whose sound must not be lost.
            if late > slack or (slack == _ROUNDING and late < -slack):
                time += round(late * rate) / rate
            slack = _GAP
        yield _Piece(rate, time, _mono(frame.to_ndarray().reshape(frame.samples, -1)))
        time += frame.samples / rate
        check_seconds(item, time)
    stated = _stated_seconds(stream)
    if item.modality == "audio" and time < 0.99 * stated - 0.25 and _states_length(container):
        raise undecodable(item, f"it ends after {time:.1f} s of its {stated:.1f} s")


def _converted(item: Item, decoded: Iterable[av.AudioFrame | Gap]) -> Iterator[av.AudioFrame | Gap]:
    # Qwen's utilities take a video's sound through 16-bit samples.
    sample_format = "s16" if item.modality == "video" else "flt"
    current = None
    for frame in decoded:
        if isinstance(frame, Gap):
            yield frame
            continue
        # A broadcast or a joined file can change its format midway.
        if (form := (frame.sample_rate, frame.layout.name, frame.format.name)) != current:
            _check_format(item, frame.sample_rate, frame.layout.nb_channels)
            current, converter = form, av.AudioResampler(format=sample_format)
        yield from converter.resample(frame)


def _silence(rate: int, time: float, count: int, lost: bool) -> Iterator[_Piece]:
    for index in range(0, count, _BLOCK):
        yield _Piece(rate, time + index / rate, np.zeros(min(_BLOCK, count - index), np.float32), lost)


def _picture_origin(container: InputContainer, sound: av.AudioStream) -> float:
    stream = next(iter(moving_pictures(container)), sound)
    return float((stream.start_time or 0) * (stream.time_base or 0))


def _stated_seconds(stream: av.AudioStream) -> float:
    return float((stream.duration or 0) * (stream.time_base or 0))


def _states_length(container: InputContainer) -> bool:
    """Whether the stated length is reliable. Most formats guess, and a screen capture's sound has gaps."""
    return container.format.name.split(",")[0] in ("flac", "mov") and not moving_pictures(container)


def _mono(samples: np.ndarray) -> np.ndarray:
    """Averages [samples, channels] into floats from -1 to 1."""
    silence, full_scale = _INTEGERS.get(samples.dtype.name, (0, 1))
    return (samples.astype(np.float32).mean(axis=1) - silence) / full_scale


def _assemble(item: Item, blocks: Iterable[np.ndarray]) -> np.ndarray:
    kept, count = [np.zeros(0, np.float32)], 0
    for block in blocks:
        kept.append(block)
        count += len(block)
        _check_length(item, count / SAMPLE_RATE)
    return np.concatenate(kept)


def _blocks(
    item: Item, pieces: Iterable[_Piece], start: float, end: float, warn: Callable[[str], None] | None
) -> Iterator[np.ndarray]:
    used = _count_loss(item, _cut(item, pieces, start, end), warn)
    for rate, run in groupby(used, lambda piece: piece.rate):
        yield from _resample((piece.samples for piece in run), rate)


def _count_loss(item: Item, pieces: Iterable[_Piece], warn: Callable[[str], None] | None) -> Iterator[_Piece]:
    """Passes the pieces on. After the last, warns of lost sound, or refuses it if that is most of it."""
    lost = total = 0.0
    for piece in pieces:
        seconds = len(piece.samples) / piece.rate
        lost, total = lost + piece.lost * seconds, total + seconds
        yield piece
    if lost:
        amount = f"{lost:.2f} s of its {total:.2f} s of sound"
        warning = damage_warning(item, lost, total, amount, "silence fills the gap")
        if warn:
            warn(warning)


def _cut(item: Item, pieces: Iterable[_Piece], start: float, end: float) -> Iterator[_Piece]:
    """Keeps the samples from `start` to `end`, rounded as Qwen's utilities do for files and for arrays."""
    is_array = isinstance(item.source, np.ndarray | torch.Tensor)
    reached = 0.0
    for rate, time, samples, lost in pieces:
        offset, first = round(time * rate), int(min(start, 1e9) * rate)
        last = int(min(end, 1e9) * rate) if is_array else first + int(min(end - start, 1e9) * rate)
        if offset >= last:
            return
        reached = time + len(samples) / rate
        kept = samples[max(0, first - offset) : last - offset]
        if len(kept):
            _check_level(item, kept)
            yield _Piece(rate, max(time, start), kept, lost)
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
