"""Distances between our results and the reference's."""

import torch


def relative_error(actual, expected):
    actual, expected = torch.as_tensor(actual).double(), torch.as_tensor(expected).double()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())


def snr_db(actual, expected):
    return float(-20 * torch.tensor(relative_error(actual, expected)).log10())
