"""Mixes a recording's channels into one."""

import math

import numpy as np

# Unrelated channels keep all their power when they are added. Two that keep less than this share
# have a correlation below -0.75.
_CANCELLED = 0.25
_SECONDS = 0.5  # the length that is checked at a time, since only part of a recording may be miswired


def mono(samples: np.ndarray, rate: int) -> np.ndarray:
    """Averages [samples, channels]. Where they would cancel, as from a miswired cable, some are inverted."""
    if samples.shape[1] == 1:
        return samples[:, 0]
    parts = np.array_split(samples, math.ceil(len(samples) / (rate * _SECONDS)))
    return np.concatenate([_mixed(part) for part in parts])


def _mixed(samples: np.ndarray) -> np.ndarray:
    centred = samples - samples.mean(axis=0)
    covariance = centred.T @ centred
    if covariance.sum() < _CANCELLED * covariance.trace():
        signs = np.where(covariance[covariance.diagonal().argmax()] < 0, -1, 1).astype(np.float32)
        samples = samples * (signs * signs[0])  # the same polarity in each part, whichever channel is loudest
    return samples.mean(axis=1)
