"""Mixes a recording's channels into one."""

import numpy as np

# Unrelated channels keep all their power when they are added. Two that keep less than this share
# have a correlation below -0.75.
_CANCELLED = 0.25


def mono(samples: np.ndarray) -> np.ndarray:
    """Averages [samples, channels]. If they would cancel, as with a miswired cable, inverts those at odds."""
    if samples.shape[1] == 1:
        return samples[:, 0]
    covariance = np.cov(samples, rowvar=False, bias=True)
    if covariance.sum() < _CANCELLED * covariance.trace():
        signs = np.where(covariance[covariance.diagonal().argmax()] < 0, -1, 1).astype(np.float32)
        samples = samples * (signs * signs[0])  # the same polarity in each block, whichever channel is loudest
    return samples.mean(axis=1)
