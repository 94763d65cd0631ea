"""Lays a track's sound on the file's time line, with silence wherever a player would be silent."""

import math
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.audio.decoding import Gap, TrackDecoder
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.refusals import past_limit, undecodable
from qwen25_omni_neuron.inputs.sources.damage import early_end_warnings
from qwen25_omni_neuron.inputs.sources.opening import check_seconds, moving_pictures

BLOCK = 2**16  # samples handled at a time

# In seconds.
_ROUNDING = 0.002  # of a time stamp
_JITTER = 0.1  # a live recorder's stamps wander, so a shorter hole is filled only where there is damage
_LEAST_LOSS = 0.04
_LEAST_EARLY = 0.5  # of sound before the first picture, to be worth a warning
_LAG = 2  # how long after the damage its hole can show: Ogg stamps a page, and not each packet
_RESTART = 1  # stamps that go back further are those of a file that was joined on
_SPLICE = 10  # in a broadcast, a longer jump can be a change of clock

_BROADCASTS = ("mpegts", "mpeg")
_LEAST_BYTE_RATE = 2000  # of a broadcast. With fewer bytes inside a jump, no time has passed.
_STATING_LENGTH = ("mov", "matroska", "ogg", "asf", "avi", "flv", "wv", "caf")  # others' length is a guess
_TRAILER_BYTES = 512  # more than a page's header and a tag


class TimedSound(NamedTuple):
    """A run of a recording's samples, with its start time."""

    rate: int
    time: float  # of the first sample, in seconds
    samples: np.ndarray  # [samples, channels]
    lost: bool = False  # silence in place of sound that could not be decoded


def read_track(
    item: MediaItem, container: InputContainer, track: av.AudioStream, damage: list[str]
) -> Iterator[TimedSound]:
    """Yields the track's sound, with no holes. Adds a warning to `damage` if the file ends early."""
    decoder, is_video = TrackDecoder(item, container, track), item.modality == "video"
    origin, rate = _origin(item, container), track.codec_context.sample_rate or limits.MIN_SAMPLE_RATE
    time, damaged_at, started = 0.0, -math.inf, False
    splices = _kind(container) in _BROADCASTS and not is_video  # a video's pictures follow any jump
    for frame in _converted(item, decoder):
        if isinstance(frame, Gap):
            if frame.lost and (started or frame.seconds):
                damaged_at = time + frame.seconds
            if started or origin is None:  # otherwise the first good frame's stamp tells how much is missing
                time = yield from _silence(item, rate, time, frame.seconds, frame.lost)
            continue
        rate, stamp = frame.sample_rate, frame.time
        if stamp is not None:
            origin = stamp - time if origin is None else origin
            late, lost = stamp - origin - time, time - damaged_at < _LAG
            if is_video and not started and late < -_ROUNDING:
                time = round(late * rate) / rate  # sound from before the first picture
                early = origin - max(stamp, 0)  # players skip negative stamps too
                if early > _LEAST_EARLY and not item.options.get("video_start"):
                    damage.append(
                        f"The {item.name} has {early:.1f} s of sound before its first picture, which is left "
                        "out. To have it heard, give the file as audio too."
                    )
            elif late < -_RESTART or (
                splices and late > _SPLICE and decoder.stride < late * _LEAST_BYTE_RATE
            ):
                origin, damaged_at = origin + late, -math.inf
            elif late > (_ROUNDING if is_video and not started else _LEAST_LOSS if lost else _JITTER):
                time = yield from _silence(item, rate, time, late, lost)
        yield TimedSound(rate, time, frame.to_ndarray().reshape(frame.samples, -1))
        time, started = time + frame.samples / rate, True
        check_seconds(item, time)
    if decoder.has_guessed:
        damage.append(f"The {item.name} has no time stamps, so times after its damage are a guess.")
    damage += _ending(item, container, track, decoder, time + max(0, origin or 0))


def stated_seconds(track: av.AudioStream) -> float:
    """The track's length as the file's header gives it, or 0."""
    return float((track.duration or 0) * (track.time_base or 0))


def check_format(item: MediaItem, rate: int, channels: int) -> None:
    """Refuses a rate or a number of channels that is past the limits."""
    if not limits.MIN_SAMPLE_RATE <= rate <= limits.MAX_SAMPLE_RATE:
        cure = f"Give a rate from {limits.MIN_SAMPLE_RATE:,} to {limits.MAX_SAMPLE_RATE:,} Hz"
        raise past_limit(item, f"is sampled at {rate:,} Hz", cure)
    if channels > limits.MAX_CHANNELS:
        cause = f"has {channels:,} channels, past the limit of {limits.MAX_CHANNELS}"
        raise past_limit(item, cause, "Give the samples of one mono or stereo clip")


def _origin(item: MediaItem, container: InputContainer) -> float | None:
    """The stamp that counts as 0, or None for that of the first sound."""
    pictures = moving_pictures(container)
    if pictures and item.modality == "video":
        return float((pictures[0].start_time or 0) * (pictures[0].time_base or 0))
    return (container.start_time or 0) / av.time_base if len(container.streams) > 1 else None


def _ending(
    item: MediaItem, container: InputContainer, track: av.AudioStream, decoder: TrackDecoder, end: float
) -> tuple[str, ...]:
    """Looks for sound that is missing after the stamp `end`, where no later stamp can show it."""
    kind, stated = _kind(container), stated_seconds(track)
    if kind in ("flac", "mov") and not moving_pictures(container) and end < 0.99 * stated - 0.25:
        raise undecodable(item, f"it ends after {end:.1f} s of its {stated:.1f} s")
    if kind in ("ogg", "aac") and decoder.unread > _TRAILER_BYTES:
        return (
            f"The {item.name} has {decoder.unread:,} bytes that cannot be read, so some sound may be lost. "
            "Use a better copy if you have one.",
        )
    return (
        early_end_warnings(item, container, max(end, decoder.others_end)) if kind in _STATING_LENGTH else ()
    )


def _kind(container: InputContainer) -> str:
    return container.format.name.split(",")[0]


def _converted(item: MediaItem, decoded: Iterable[av.AudioFrame | Gap]) -> Iterator[av.AudioFrame | Gap]:
    # Qwen's utilities take a video's sound through 16-bit samples.
    sample_format = "s16" if item.modality == "video" else "flt"
    current = None
    for frame in decoded:
        if isinstance(frame, Gap):
            yield frame
            continue
        # A broadcast or a joined file can change its format midway.
        if (form := (frame.sample_rate, frame.layout.name, frame.format.name)) != current:
            check_format(item, frame.sample_rate, frame.layout.nb_channels)
            current, converter = form, av.AudioResampler(format=sample_format)
        yield from converter.resample(frame)


def _silence(
    item: MediaItem, rate: int, time: float, seconds: float, lost: bool
) -> Generator[TimedSound, None, float]:
    """Yields silence from `time` on, and returns the time at which it ends."""
    check_seconds(item, time + seconds)
    check_format(item, rate, 1)
    count = round(seconds * rate)
    for index in range(0, count, BLOCK):
        yield TimedSound(
            rate, time + index / rate, np.zeros((min(BLOCK, count - index), 1), np.float32), lost
        )
    return time + count / rate
