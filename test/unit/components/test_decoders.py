"""The Thinker and the Talker against transformers, under teacher forcing."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.compilation.recipes import CATALOG, graph_spec
from qwen25_omni_neuron.components.calls import Call
from qwen25_omni_neuron.components.decoder.runner import DecoderRunner, Run
from qwen25_omni_neuron.components.settings import make_settings
from qwen25_omni_neuron.components.talker.graph import NO_CODE
from qwen25_omni_neuron.components.thinker.runner import ThinkerRunner
from qwen25_omni_neuron.engine.scheduler import ReadyCall, pick
from support.builds import CONTEXT
from support.hlo_sizes import real_config
from support.measures import relative_error
from support.poisoning import assert_nan_stays_with_its_request
from support.runners import PRIMITIVES, blocks_of, load_runner, small_settings

TOLERANCE = 2e-5
each_form = pytest.mark.parametrize("primitives", PRIMITIVES)
each_layout = pytest.mark.parametrize("layout", ["7b", "3b"])


@pytest.fixture(scope="module")
def runner_of(standin_of):
    return cache(lambda name, layout, primitives: load_runner(standin_of(layout), name, primitives))


def random_prompt(width, tokens, seed=0):
    """Embeddings, and positions that differ on each axis, repeat and go backwards."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tokens, width, generator=generator), torch.randint(
        0, 60, (3, tokens), generator=generator
    )


def feed(runner, request, inputs, positions, lengths):
    start, outputs = 0, []
    for length in lengths:
        rows = slice(start, start + length)
        outputs += runner.run(
            [Run(blocks_of(request), start, tuple(each[rows] for each in inputs), positions[:, rows])]
        )
        start += length
    return outputs


def thinker_case(reference, tokens, seed=0):
    thinker = reference.model.thinker
    embeddings, positions = random_prompt(thinker.lm_head.in_features, tokens, seed)
    hidden = thinker.model(inputs_embeds=embeddings[None], position_ids=positions[:, None]).last_hidden_state[
        0
    ]
    return embeddings, positions, hidden, thinker.lm_head(hidden)


@each_form
@each_layout
@settings(max_examples=8)
@given(lengths=st.lists(st.integers(1, 64), min_size=1, max_size=5), number=st.integers(0, 3))
def test_thinker_in_chunks_of_any_size(runner_of, reference_of, layout, primitives, lengths, number):
    embeddings, positions, hidden, logits = thinker_case(reference_of(layout), sum(lengths))
    outputs = feed(runner_of("thinker", layout, primitives), number, (embeddings,), positions, lengths)
    assert relative_error(torch.cat([output.hidden for output in outputs]), hidden) < TOLERANCE
    last_rows = torch.tensor(lengths).cumsum(0) - 1
    assert relative_error(torch.stack([output.logits for output in outputs]), logits[last_rows]) < TOLERANCE


@each_form
def test_padding_spares_a_full_context_and_its_neighbour(runner_of, reference, primitives):
    runner = runner_of("thinker", "7b", primitives)
    other, other_positions, _, other_logits = thinker_case(reference, 11, seed=1)
    feed(runner, 1, (other,), other_positions, [10])
    embeddings, positions, _, logits = thinker_case(reference, CONTEXT)
    outputs = feed(runner, 0, (embeddings,), positions, [64] * 15 + [59, 5])
    assert relative_error(outputs[-1].logits, logits[-1]) < TOLERANCE
    (output,) = runner.run([Run(blocks_of(1), 10, (other[10:],), other_positions[:, 10:])])
    assert relative_error(output.logits, other_logits[-1]) < TOLERANCE


@each_form
def test_a_batch_with_idle_rows_beside_a_half_prefilled_request(runner_of, reference, primitives):
    runner = runner_of("thinker", "7b", primitives)
    half, half_positions, _, half_logits = thinker_case(reference, 30)
    feed(runner, 0, (half,), half_positions, [15])
    runs, expected = [], []
    for request, tokens in ((3, 40), (1, 7)):
        embeddings, positions, _, logits = thinker_case(reference, tokens + 1, seed=request)
        feed(runner, request, (embeddings,), positions, [tokens])
        runs.append(Run(blocks_of(request), tokens, (embeddings[-1:],), positions[:, -1:]))
        expected.append(logits[-1])
    outputs = runner.run(runs) + runner.run([Run(blocks_of(0), 15, (half[15:],), half_positions[:, 15:])])
    for output, logits in zip(outputs, [*expected, half_logits[-1]], strict=True):
        assert relative_error(output.logits, logits) < TOLERANCE


def test_rows_that_were_never_written_read_alike_in_both_forms(standin, reference, dirty_memory):
    embeddings, positions, _, _ = thinker_case(reference, 5)
    runs = [
        Run(blocks_of(1), 20, (embeddings[:4],), positions[:, :4]),
        Run(blocks_of(2), 20, (embeddings[4:],), positions[:, 4:]),
    ]
    traced, tuned = (load_runner(standin, "thinker", form) for form in ("traced", "tuned"))
    for run in runs:
        assert relative_error(tuned.run([run])[0].logits, traced.run([run])[0].logits) < TOLERANCE


@pytest.mark.parametrize(
    ("blocks", "start"),
    [([0], 0), ([-1], 0), ([10**6], 0), ([1], -1), ([1], 127), (range(1, 10), CONTEXT - 1)],
)
def test_the_host_refuses_an_index_out_of_range(runner_of, reference, blocks, start):
    embeddings, positions, _, _ = thinker_case(reference, 2)
    with pytest.raises(IndexError, match="outside"):
        runner_of("thinker", "7b", "tuned").run([Run(blocks, start, (embeddings,), positions)])


@each_form
@each_layout
def test_talker_with_the_fused_table(runner_of, reference_of, standin_of, layout, primitives):
    talker = reference_of(layout).model.talker
    states, positions = random_prompt(talker.config.embedding_size, 24)
    codes = torch.tensor([NO_CODE] * 18 + [8292, 8293, 0, 17, 8191, 4000], dtype=torch.int32)
    summed = states + talker.model.embed_tokens(codes.clamp(min=0)) * (codes != NO_CODE)[:, None]
    hidden = talker.model(
        inputs_embeds=talker.thinker_to_talker_proj(summed)[None], position_ids=positions[:, None]
    )
    expected = talker.codec_head(hidden.last_hidden_state[0, 19:])

    runner = runner_of("talker", layout, primitives)
    outputs = feed(runner, 2, (codes, states), positions, [20, 1, 1, 1, 1])
    assert relative_error(torch.stack([output.logits for output in outputs]), expected) < TOLERANCE
    config = open_checkpoint(standin_of(layout)).config
    module = graph_spec("talker", config, small_settings(config)).build()
    assert module.code_table.shape == (8448, talker.config.hidden_size)


@each_form
def test_bfloat16_is_as_close_as_the_reference_in_bfloat16(standin, reference, primitives):
    embeddings, positions, hidden, _ = thinker_case(reference, 50)
    text = reference.model.thinker.model
    narrow = {name: weight.bfloat16() for name, weight in text.named_parameters()}
    arguments = {"inputs_embeds": embeddings[None].bfloat16(), "position_ids": positions[:, None]}
    theirs = torch.func.functional_call(text, narrow, (), arguments).last_hidden_state[0]

    runner = load_runner(standin, "thinker", primitives, dtype="bfloat16")
    outputs = feed(runner, 0, (embeddings.bfloat16(),), positions, [48, 1, 1])
    ours = torch.cat([output.hidden for output in outputs])
    assert ours.dtype == torch.bfloat16
    assert relative_error(ours, hidden) < 1.5 * relative_error(theirs, hidden)


@settings(max_examples=20)
@given(context=st.integers(2, 32768), requests=st.integers(1, 16))
def test_the_smallest_pool_holds_the_longest_request_and_a_block_for_each_other(context, requests):
    config = real_config("7b")
    chosen = make_settings(config, max_model_len=context, max_num_seqs=requests, kv_cache_tokens=context)
    for name, tokens in (("thinker", context), ("talker", context + 4098)):
        spec = CATALOG[name].spec(replace(config.of(name), num_hidden_layers=1), chosen)
        blocks, _, rows, _ = spec.build().layers[0].attention.keys.shape
        lengths = [inputs[-3 if "scores" in each else -1].shape[0] for each, inputs in spec.buckets.items()]
        assert rows == 128 and not any(length % 128 for length in lengths)
        assert tokens <= max(lengths) <= (blocks - requests) * 128


@each_form
def test_no_nan_passes_from_one_request_to_another(runner_of, primitives):
    assert_nan_stays_with_its_request(runner_of("thinker", "7b", primitives))


@pytest.mark.parametrize(
    ("backend", "context", "first", "together"),
    [
        ("neuron", 32768, 0, [0]),
        ("neuron", 32768, 5, [0, *range(1, 5), *range(6, 16)]),
        ("neuron", 8192, 0, range(16)),  # reading the weights twice would cost more
        ("cpu", 32768, 0, range(16)),  # which reads only the rows that are filled
    ],
)
def test_one_long_row_gets_its_own_call_where_that_is_cheaper(backend, context, first, together):
    config = real_config("7b")
    chosen = make_settings(config, backend=backend, max_model_len=context, max_num_seqs=16)
    runner = DecoderRunner.__new__(ThinkerRunner)
    DecoderRunner.__init__(runner, None, config.thinker, chosen, None)
    runs = [Run(range(1, 30), 3000 if row == first else 50, (), torch.zeros(3, 1)) for row in range(16)]
    assert list(runner.first_batch(runs)) == list(together)
    ready = [ReadyCall(Call(runner, run), since=row) for row, run in enumerate(runs)]
    batch = pick(ready, [], 0, float, len)
    assert batch == [ready[row] for row in together]
    others = [each for each in ready if each not in batch]
    assert pick(others, [batch], 0, float, len) == others  # queued behind it, and not kept to join it
