"""The vision and audio encoders against transformers."""

from functools import cache

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from qwen25_omni_neuron.components.calls import complete
from qwen25_omni_neuron.inputs.types import Pictures, Sound
from support.measures import relative_error
from support.runners import PRIMITIVES, load_runner

TOLERANCE = 2e-5
each_form = pytest.mark.parametrize("primitives", PRIMITIVES)


@pytest.fixture(scope="module")
def runner_of(standin):
    buckets = {"vision": [256, 1024, 2304], "audio": [1, 2]}
    return cache(lambda name, primitives: load_runner(standin, name, primitives, buckets=buckets))


@each_form
@settings(max_examples=10)
@given(pairs=st.integers(1, 5), rows=st.integers(1, 10), columns=st.integers(1, 10))
@example(pairs=1, rows=23, columns=21)  # more queries than full attention takes at once
@example(pairs=5, rows=3, columns=5)  # two pairs share a call, and the last is alone
def test_vision_at_any_grid(runner_of, reference, primitives, pairs, rows, columns):
    grid = (pairs, 2 * rows, 2 * columns)
    patches = torch.randn(4 * pairs * rows * columns, 1176, generator=torch.Generator().manual_seed(0))
    expected = reference.model.thinker.visual(patches, grid_thw=torch.tensor([grid]))
    ours = complete(runner_of("vision", primitives).encode(Pictures(patches, grid)))
    assert relative_error(ours, expected) < TOLERANCE


@each_form
@settings(max_examples=10)
@given(frames=st.integers(3, 900))
@example(frames=3)
@example(frames=200)
@example(frames=201)
@example(frames=402)
@example(frames=453)
def test_audio_at_any_length(runner_of, reference, primitives, frames):
    features = torch.randn(frames, 128, generator=torch.Generator().manual_seed(0))
    expected = reference.model.thinker.get_audio_features(
        features.T[None], torch.ones(1, frames, dtype=torch.long)
    )
    ours = complete(runner_of("audio", primitives).encode(Sound(features)))
    assert relative_error(ours, expected) < TOLERANCE
