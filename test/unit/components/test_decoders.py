"""The Thinker and the Talker against transformers, under teacher forcing."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.compilation.recipes import CATALOG, graph_spec
from qwen25_omni_neuron.components.decoder.runner import Run
from qwen25_omni_neuron.components.settings import make_settings
from qwen25_omni_neuron.components.talker.graph import NO_CODE
from support.builds import CONTEXT
from support.hlo_sizes import real_config
from support.measures import relative_error
from support.runners import PRIMITIVES, load_runner, small_settings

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


def feed(runner, slot, inputs, positions, lengths):
    start, outputs = 0, []
    for length in lengths:
        rows = slice(start, start + length)
        outputs += runner.run([Run(slot, start, tuple(each[rows] for each in inputs), positions[:, rows])])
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
@given(lengths=st.lists(st.integers(1, 64), min_size=1, max_size=5), slot=st.integers(0, 3))
def test_thinker_in_chunks_of_any_size(runner_of, reference_of, layout, primitives, lengths, slot):
    embeddings, positions, hidden, logits = thinker_case(reference_of(layout), sum(lengths))
    outputs = feed(runner_of("thinker", layout, primitives), slot, (embeddings,), positions, lengths)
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
    (output,) = runner.run([Run(1, 10, (other[10:],), other_positions[:, 10:])])
    assert relative_error(output.logits, other_logits[-1]) < TOLERANCE


@each_form
def test_a_batch_with_idle_rows_beside_a_half_prefilled_slot(runner_of, reference, primitives):
    runner = runner_of("thinker", "7b", primitives)
    # Idle rows name slot 0, so that is the one to leave half filled.
    half, half_positions, _, half_logits = thinker_case(reference, 30)
    feed(runner, 0, (half,), half_positions, [15])
    runs, expected = [], []
    for slot, tokens in ((3, 40), (1, 7)):
        embeddings, positions, _, logits = thinker_case(reference, tokens + 1, seed=slot)
        feed(runner, slot, (embeddings,), positions, [tokens])
        runs.append(Run(slot, tokens, (embeddings[-1:],), positions[:, -1:]))
        expected.append(logits[-1])
    outputs = runner.run(runs) + runner.run([Run(0, 15, (half[15:],), half_positions[:, 15:])])
    for output, logits in zip(outputs, [*expected, half_logits[-1]], strict=True):
        assert relative_error(output.logits, logits) < TOLERANCE


def test_rows_that_were_never_written_read_alike_in_both_forms(standin, reference, dirty_memory):
    embeddings, positions, _, _ = thinker_case(reference, 5)
    runs = [Run(1, 20, (embeddings[:4],), positions[:, :4]), Run(2, 20, (embeddings[4:],), positions[:, 4:])]
    traced, tuned = (load_runner(standin, "thinker", form) for form in ("traced", "tuned"))
    for run in runs:
        assert relative_error(tuned.run([run])[0].logits, traced.run([run])[0].logits) < TOLERANCE


@pytest.mark.parametrize(("slot", "start"), [(4, 0), (-1, 0), (0, -1), (0, CONTEXT - 1)])
def test_the_host_refuses_an_index_out_of_range(runner_of, reference, slot, start):
    embeddings, positions, _, _ = thinker_case(reference, 2)
    with pytest.raises(IndexError, match="outside"):
        runner_of("thinker", "7b", "tuned").run([Run(slot, start, (embeddings,), positions)])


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
@given(context=st.integers(2, 32768), slots=st.integers(1, 16))
def test_every_cache_length_and_stride_is_a_multiple_of_128(context, slots):
    config = real_config("7b")
    chosen = make_settings(config, max_model_len=context, max_num_seqs=slots)
    for name, tokens in (("thinker", context), ("talker", context + 4098)):
        spec = CATALOG[name].spec(replace(config.of(name), num_hidden_layers=1), chosen)
        stride, rest = divmod(spec.build().layers[0].attention.keys.shape[1], slots)
        lengths = [inputs[-1].shape[0] for inputs in spec.buckets.values()]
        assert [rest, *(rows % 128 for rows in (stride, *lengths))] == [0] * (2 + len(lengths))
        assert tokens <= max(lengths) <= stride
        assert tokens < stride <= tokens + 128
