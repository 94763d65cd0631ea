"""Reads a clip or a video's sound track as mono float32 samples at 16 kHz."""

import math
from itertools import groupby

import av
import numpy as np
import soxr
from av.container import InputContainer

from qwen25_omni_neuron.inputs.messages import Item
from qwen25_omni_neuron.inputs.sources import open_container, unusable

SAMPLE_RATE = 16000


def read_audio(item: Item) -> np.ndarray:
    if isinstance(item.source, np.ndarray):
        samples = _from_array(item, item.source)
    else:
        with open_container(item) as container:
            if not container.streams.audio:
                raise unusable(item, "has no sound in it", "Give an audio file, such as a WAV or MP3")
            # Qwen's utilities take a video's sound through 16-bit samples.
            samples = _decode(container, "s16" if item.modality == "video" else "flt")
    if not np.isfinite(samples).all():
        raise unusable(item, "has samples that are NaN or infinite", "Remove them")
    return samples


def _from_array(item: Item, array: np.ndarray) -> np.ndarray:
    if array.ndim != 1 or array.dtype.kind != "f":
        raise unusable(
            item,
            f"is an array of {array.dtype} with the shape {array.shape}",
            "Give one axis of floats from -1 to 1, sampled at 16 kHz",
        )
    return array.astype(np.float32)


def _decode(container: InputContainer, sample_format: str) -> np.ndarray:
    pieces = [np.zeros(0, np.float32)]
    # A broadcast or a joined file can change its format midway.
    runs = groupby(container.decode(audio=0), lambda f: (f.sample_rate, f.layout.name, f.format.name))
    for (rate, _, _), frames in runs:
        converter = av.AudioResampler(format=sample_format)
        mono = [_mono(converted) for frame in frames for converted in converter.resample(frame)]
        pieces.append(_resample(np.concatenate(mono), rate))
    return np.concatenate(pieces)


def _mono(frame: av.AudioFrame) -> np.ndarray:
    samples = frame.to_ndarray().reshape(frame.samples, -1)
    full_scale = 32768 if samples.dtype == np.int16 else 1
    return samples.astype(np.float32).mean(axis=1) / full_scale


def _resample(samples: np.ndarray, rate: int) -> np.ndarray:
    """With the filter and the length of librosa, which Qwen's utilities call."""
    if rate == SAMPLE_RATE:
        return samples
    length = math.ceil(len(samples) * (SAMPLE_RATE / rate))
    resampled = soxr.resample(samples, rate, SAMPLE_RATE, quality="HQ")[:length]
    return np.pad(resampled, (0, length - len(resampled)))
