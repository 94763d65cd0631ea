"""Tells sound from silence, which is whatever is both quiet and steady.

Level alone would lose a quiet speaker, and a voice activity detector would lose music and singing.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qwen25_omni_neuron.inputs.audio.reading import SAMPLE_RATE

FRAME = SAMPLE_RATE // 50
_BINS, _BINS_A_BAND = slice(2, 158), 3  # bands of 150 Hz from 100 Hz up, which leaves out rumble
_SMOOTHED_FRAMES = 9  # enough that steady noise never rises by chance
_FEWEST_FRAMES = 50  # a shorter clip may hold one word and no background to compare it with
_BACKGROUND_PERCENTILE = 10
# Powers, where full scale is 1.
_LOUD, _FAINTEST_BACKGROUND, _RISE = 10 ** (-40 / 10), 10 ** (-100 / 10), 10 ** (10 / 10)


def sounding_frames(samples: np.ndarray) -> np.ndarray:
    """For each `FRAME` of samples, whether it is loud, or rises above the background in some band."""
    power = _band_power(samples)
    background = np.percentile(power, _BACKGROUND_PERCENTILE, axis=0) if len(power) >= _FEWEST_FRAMES else 0
    rises = power > _RISE * np.maximum(background, _FAINTEST_BACKGROUND)
    return rises.any(axis=1) | (power.sum(axis=1) > _LOUD)


def _band_power(samples: np.ndarray) -> np.ndarray:
    """The mean square in each band around each frame, as [frames, bands]."""
    frames = np.pad(samples, (0, -len(samples) % FRAME), "reflect").reshape(-1, FRAME)
    window = np.hanning(FRAME)
    spectrum = np.fft.rfft((frames - frames.mean(axis=1, keepdims=True)) * window)[:, _BINS]
    power = 2 * np.abs(spectrum) ** 2 / (FRAME * (window**2).sum())
    bands = power.reshape(len(frames), -1, _BINS_A_BAND).sum(axis=2)
    bands = np.pad(bands, ((_SMOOTHED_FRAMES // 2,) * 2, (0, 0)), "symmetric")
    return sliding_window_view(bands, _SMOOTHED_FRAMES, axis=0).mean(axis=2)
