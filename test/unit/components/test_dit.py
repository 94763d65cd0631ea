"""The DiT against transformers: one evaluation, where faults show most, and then the solver."""

from functools import cache
from itertools import pairwise

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from qwen25_omni_neuron.checkpoint.voices import read_voices
from qwen25_omni_neuron.components.calls import complete
from qwen25_omni_neuron.components.dit import solver
from qwen25_omni_neuron.components.dit.tiling import whole_tiles
from qwen25_omni_neuron.layers.rotary import frequencies
from support.measures import relative_error
from support.runners import PRIMITIVES, load_runner


@pytest.fixture(scope="module")
def runner_of(standin):
    return cache(lambda primitives: load_runner(standin, "dit", primitives))


@pytest.fixture(scope="module")
def dit(reference):
    return reference.model.token2wav.code2wav_dit_model


@pytest.fixture(scope="module")
def voice(standin, runner_of):
    return read_voices(standin, runner_of("tuned").config)["Ethan"]


def random_codes(count):
    return torch.randint(0, 8194, (count,), generator=torch.Generator().manual_seed(count)).tolist()


@pytest.mark.parametrize("primitives", PRIMITIVES)
@settings(max_examples=10)
@given(count=st.integers(1, 150), time=st.integers(0, solver.TIMES - 1))
@example(count=53, time=13)  # four blocks and a partial one, across two tiles
@example(count=48, time=27)
def test_one_evaluation_at_any_length(runner_of, dit, voice, primitives, count, time):
    runner, codes = runner_of(primitives), random_codes(count)
    state = runner.draw_noise(count, torch.Generator().manual_seed(0))
    embedding = voice.embedding[:, None].expand(-1, len(state), -1)
    guided, unguided = dit(
        state[None], voice.reference_mel, embedding, torch.tensor([codes]), solver.times()[time]
    )
    expected = guided + 0.5 * (guided - unguided)
    ours, _ = complete(runner.velocity(runner.prepare_whole(codes, voice), time, state))
    # The mean is mostly the output's bias, which would hide an error.
    assert relative_error(ours - expected.mean(), expected - expected.mean()) < 2e-5


def test_the_solved_mel_beyond_the_largest_bucket(runner_of, dit, voice):
    runner, codes = runner_of("tuned"), random_codes(131)
    assert len(runner.prepare_whole(codes, voice)) > 2
    torch.manual_seed(7)
    expected = dit.sample(voice.embedding, voice.reference_mel, torch.tensor([codes]))[0].T
    ours = complete(runner.mel(codes, voice, torch.Generator().manual_seed(7), solver.runge_kutta))
    assert relative_error(ours, expected) < 1e-5


def test_rotary_frequencies_come_from_the_file(runner_of, dit):
    runner = runner_of("tuned")
    assert torch.equal(runner.frequencies, dit.rotary_embed.inv_freq)
    assert not torch.equal(runner.frequencies, frequencies(runner.config.head_dim, 10000.0))


def test_noise_drawn_in_pieces_is_the_start_of_the_references(runner_of):
    generator = torch.Generator().manual_seed(3)
    ours = torch.cat([runner_of("tuned").draw_noise(count, generator) for count in (24, 1, 37)])
    torch.manual_seed(3)
    assert torch.equal(ours, torch.randn(1, 30000, 80)[0, : len(ours)])


def test_a_code_that_the_dit_lacks_never_reaches_the_graph(runner_of, voice):
    with pytest.raises(IndexError, match="8194"):
        runner_of("tuned").prepare_whole([1, 8194], voice)


@given(blocks=st.integers(1, 400), sizes=st.sets(st.integers(2, 40), min_size=1, max_size=5))
def test_tiles_cover_the_speech_and_each_has_its_look_ahead(blocks, sizes):
    tiles = whole_tiles(blocks, sorted(sizes), look_ahead=1)
    assert (tiles[0].start, tiles[-1].start + tiles[-1].finished) == (0, blocks)
    assert all(tile.size in sizes and 0 < tile.finished <= tile.size for tile in tiles)
    for tile, following in pairwise(tiles):
        assert following.start == tile.start + tile.finished < tile.start + tile.size
