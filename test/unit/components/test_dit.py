"""The DiT against transformers: one evaluation, where faults show most, and then the solver."""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.checkpoint.voices import read_voices
from qwen25_omni_neuron.components.calls import complete
from qwen25_omni_neuron.components.dit import solver, weights
from qwen25_omni_neuron.components.dit.runner import TileStep
from qwen25_omni_neuron.components.dit.stream import MelStream
from qwen25_omni_neuron.components.dit.tiling import Tile, whole_tiles
from qwen25_omni_neuron.diagnostics.verify.cases import pinned
from qwen25_omni_neuron.layers.rotary import frequencies, tables
from support.measures import relative_error
from support.runners import PRIMITIVES, load_runner


@pytest.fixture(scope="module")
def runner_of(standin):
    return cache(lambda primitives: load_runner(standin, "dit", primitives))


@pytest.fixture(scope="module")
def by_default(standin):
    return load_runner(standin, "dit", buckets=None)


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
    ours = complete(runner.change(runner.prepare_whole(codes, voice), solver.evaluation(time), state, row=0))
    # The mean is mostly the output's bias, which would hide an error.
    assert relative_error(ours - expected.mean(), expected - expected.mean()) < 2e-5


def test_the_solved_mel_beyond_the_largest_bucket(runner_of, dit, voice):
    runner, codes = runner_of("tuned"), random_codes(131)
    assert len(runner.prepare_whole(codes, voice)) > 2
    torch.manual_seed(7)
    expected = dit.sample(voice.embedding, voice.reference_mel, torch.tensor([codes]))[0].T
    ours = complete(runner.mel(codes, voice, torch.Generator().manual_seed(7), solver.RUNGE_KUTTA))
    assert relative_error(ours, expected) < 1e-5


def test_whole_steps_in_the_graph_give_the_references_mel(by_default, dit, voice):
    codes = random_codes(41)
    torch.manual_seed(7)
    expected = dit.sample(voice.embedding, voice.reference_mel, torch.tensor([codes]))[0].T
    steps = by_default.mel(codes, voice, torch.Generator().manual_seed(7), solver.RUNGE_KUTTA)
    ours, buckets = with_buckets(steps)
    assert buckets == ["blocks_4_evaluations_4"] * 9
    assert relative_error(ours, expected) < 1e-5


def test_euler_takes_the_references_nine_steps_three_at_a_time(by_default, dit, voice):
    codes, grid = random_codes(20), 1 - torch.cos(torch.linspace(0, torch.pi / 2, 10))
    state = by_default.draw_noise(20, torch.Generator().manual_seed(7))
    embedding = voice.embedding[:, None].expand(-1, len(state), -1)
    for now, later in pairwise(grid):
        guided, unguided = dit(state[None], voice.reference_mel, embedding, torch.tensor([codes]), now)
        state = state + (later - now) * (1.5 * guided - 0.5 * unguided)
    ours, buckets = with_buckets(by_default.mel(codes, voice, torch.Generator().manual_seed(7), solver.EULER))
    assert buckets == ["blocks_2_evaluations_3"] * 3
    assert relative_error(ours, state) < 1e-5


def with_buckets(steps):
    """The result, and the graph of each call."""
    buckets, result = [], None
    while True:
        try:
            call = steps.send(result)
        except StopIteration as end:
            return end.value, buckets
        buckets.append(call.runner.bucket([call.item]))
        (result,) = call.runner.run([call.item])


def streamed(runner, codes, voice, quality, text_tokens=0):
    stream, pieces = (
        MelStream(runner, voice, torch.Generator().manual_seed(7), quality, lambda: text_tokens),
        [],
    )
    while stream.codes_wanted <= len(codes):
        pieces.append(complete(stream.advance(codes)))
    return [*pieces, complete(stream.finish(codes))]


@pytest.mark.parametrize("quality", solver.SOLVERS)
def test_a_stream_is_the_same_without_the_optional_graphs(by_default, voice, quality):
    plain, codes = pinned(by_default, buckets=by_default.buckets[:5]), random_codes(65)
    assert {each.evaluations for each in plain.buckets} == {1}
    ours, expected = (
        torch.cat([piece.finished for piece in streamed(runner, codes, voice, quality, 13)])
        for runner in (by_default, plain)
    )
    assert relative_error(ours, expected) < 2e-6


def test_live_settles_on_the_mel_of_high_and_fades_where_it_solves_again(by_default, voice):
    codes = random_codes(125)
    *live, last = streamed(by_default, codes, voice, "live", text_tokens=30)
    assert [len(piece.finished) for piece in live] == [16, 20, 20, 20, 20, 72]
    exact = complete(by_default.mel(codes, voice, torch.Generator().manual_seed(7), solver.RUNGE_KUTTA))
    rough = complete(by_default.mel(codes, voice, torch.Generator().manual_seed(7), solver.EULER))
    after = torch.cat([live[-1].finished, last.finished])
    assert relative_error(after, exact[96:]) < 0.1 * relative_error(rough[96:], exact[96:])
    # Across the frames held back, the distance from the earlier solution grows from nearly nothing.
    for earlier, later in pairwise(live[:5]):
        moved = (later.finished[: len(earlier.provisional)] - earlier.provisional).norm(dim=1)
        assert moved[0] < 0.3 * moved[-1]


@settings(max_examples=15)
@given(
    counts=st.lists(st.integers(1, 48), min_size=2, max_size=4),
    steps=st.sampled_from([solver.RUNGE_KUTTA, solver.EULER, tuple(map(solver.evaluation, range(28)))]),
    data=st.data(),
)
def test_tiles_of_different_requests_share_a_call_and_nothing_else(by_default, standin, counts, steps, data):
    runner, items, voices = by_default, [], list(read_voices(standin, by_default.config).values())
    for slot, count in enumerate(counts):
        start, blocks, step = data.draw(st.integers(0, 3)), -(-count // 12), data.draw(st.sampled_from(steps))
        tile = Tile(start, blocks, data.draw(st.integers(1, blocks)))
        prepared = runner.prepare(tile, random_codes(12 * start + count), data.draw(st.sampled_from(voices)))
        state = runner.draw_noise(count, torch.Generator().manual_seed(count))
        items.append(TileStep(prepared, step, state, slot * solver.MOST_EVALUATIONS, start > 0))
    assume(runner.fits(items))

    def results(run):
        """Each tile's change from a known left context, and a second that shows what context it left."""
        for item in items:
            runner.run([replace(item, state=item.state.flip(0), has_context=False)])
        changes = run()
        return [(changes.pop(0), runner.run([replace(item, has_context=True)])[0]) for item in items]

    alone = results(lambda: [runner.run([item])[0] for item in items])
    spoilt = data.draw(st.sampled_from(items))
    shared = [replace(item, state=item.state * torch.nan) if item is spoilt else item for item in items]
    for item, together, expected in zip(items, results(lambda: runner.run(shared)), alone, strict=True):
        if item is not spoilt:
            assert max(map(relative_error, together, expected)) < 1e-5


def test_tiles_share_a_call_only_where_that_saves_time(by_default, voice):
    def items(*lengths, step=solver.RUNGE_KUTTA[0]):
        tiles = [by_default.prepare(Tile(0, each, 1), random_codes(12 * each), voice) for each in lengths]
        return [TileStep(tile, step, torch.empty(0), 0, False) for tile in tiles]

    assert by_default.bucket(items(2, 2, 2)) == "blocks_8_evaluations_4"
    assert all(by_default.fits(items(*each)) for each in [(2, 2), (2, 2, 2), (4, 2), (8, 4, 2, 2)])
    assert not any(by_default.fits(items(*each)) for each in [(8, 2), (16, 2), (2,) * 5])
    assert not by_default.fits(items(2) + items(2, step=solver.EULER[0]))


def test_rotary_frequencies_come_from_the_file(standin, dit):
    checkpoint = open_checkpoint(standin)
    config = checkpoint.config.of("dit")
    last_block = dict(weights.rank_weights(config, checkpoint.tensors(), Shard()))["cos"][-1]
    frames = torch.arange(510 * 24, 511 * 24)[:, None]
    assert torch.allclose(last_block, tables(frames * dit.rotary_embed.inv_freq)[0], atol=1e-6)
    assert not torch.allclose(
        last_block, tables(frames * frequencies(config.head_dim, 10000.0))[0], atol=1e-2
    )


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
    assert all(0 < tile.finished <= tile.size <= max(sizes) for tile in tiles)
    for tile, following in pairwise(tiles):
        assert tile.size in sizes
        assert following.start == tile.start + tile.finished < tile.start + tile.size
