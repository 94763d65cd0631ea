"""A stand-in's HLO, executed as four replicas through the real runners, against `cpu` at TP=1."""

import math
from functools import partial

import pytest
import torch

from qwen25_omni_neuron.backends.lowering.lowered import lower
from qwen25_omni_neuron.backends.protocol import GraphCall
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.checkpoint.voices import read_voices
from qwen25_omni_neuron.compilation.recipes import CATALOG, graph_spec
from qwen25_omni_neuron.components.calls import complete
from qwen25_omni_neuron.components.decoder.runner import Run
from qwen25_omni_neuron.components.dit.runner import TileStep
from qwen25_omni_neuron.components.dit.solver import RUNGE_KUTTA, evaluation
from qwen25_omni_neuron.components.dit.tiling import Tile
from qwen25_omni_neuron.components.settings import COMPONENTS
from qwen25_omni_neuron.components.talker.graph import NO_CODE
from qwen25_omni_neuron.components.vision.graph import QUERIES_AT_ONCE
from qwen25_omni_neuron.diagnostics.verify.cases import pinned
from qwen25_omni_neuron.inputs.types import Pictures, Sound
from support.builds import CONTEXT, TALKER_CONTEXT
from support.hlo_faults import second_part
from support.hlo_replicas import RANKS, HloGraph, replicas
from support.measures import relative_error
from support.poisoning import assert_nan_stays_with_its_request
from support.runners import blocks_of, load_runner, small_settings
from support.scoring import assert_scores_equal_single_calls
from support.talker_steps import assert_steps_equal_single_calls

TOLERANCE = 2e-5
BUCKETS = {
    "thinker_prefill": [(16, CONTEXT)],
    "thinker_decode": [(1, 128), (4, CONTEXT)],
    "talker_prefill": [(16, TALKER_CONTEXT)],
    "talker_decode": [(1, 128), (4, TALKER_CONTEXT)],
    "talker_steps": [(4, 128)],
    "vision": [256, QUERIES_AT_ONCE + 64],
    "audio": [2],
    "dit": [3],  # six rows do not divide among four ranks
    "dit_steps": [(4, 4)],
}


@pytest.fixture(scope="module")
def runners_of(standin_of):
    """A component's runner on HLO, and the same on `cpu`."""
    checkpoints = {layout: open_checkpoint(standin_of(layout)) for layout in ("7b", "3b")}
    settings = small_settings(checkpoints["7b"].config, tensor_parallel_size=RANKS, buckets=BUCKETS)
    # Only the decoders differ in the 3B, whose heads do not divide by four.
    cases = [*(("7b", name) for name in COMPONENTS), ("3b", "thinker"), ("3b", "talker")]
    specs = {(layout, name): graph_spec(name, checkpoints[layout].config, settings) for layout, name in cases}

    with replicas() as pipe:
        graphs = iter(list(lower(list(specs.values()))))
        lowered = {case: [next(graphs) for _ in spec.buckets] for case, spec in specs.items()}

        def runners(name, layout="7b"):
            checkpoint = checkpoints[layout]
            config, tensors = checkpoint.config.of(name), checkpoint.tensors()
            weights = partial(CATALOG[name].rank_weights, config, tensors)
            graph = HloGraph(pipe, specs[layout, name], lowered[layout, name], weights)
            on_cpu = load_runner(checkpoint.folder, name, buckets=BUCKETS)
            return CATALOG[name].runner(graph, config, settings, tensors), on_cpu

        yield runners


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_the_lowering_has_the_fault_of_neurons_tracer():
    """Without it, the other tests here would pass on graphs that are wrong on Trainium."""
    x, results = noise(2, 8), {}
    specs = [second_part(method) for method in ("split", "tensor_split")]
    with replicas() as pipe:
        for spec, graph in zip(specs, lower(specs), strict=True):
            (results[spec.component],) = HloGraph(pipe, spec, [graph], lambda _: [])(
                GraphCall("only", (x,))
            ).result()
    assert torch.equal(results["tensor_split"], x[:, 5:])
    assert not torch.equal(results["split"], x[:, 5:])


@pytest.mark.parametrize("layout", ["7b", "3b"])
@pytest.mark.parametrize("name", ["thinker", "talker"])
def test_a_decoder_carries_its_cache_from_prefill_to_decode(runners_of, standin_of, name, layout):
    on_hlo, on_cpu = runners_of(name, layout)
    width = open_checkpoint(standin_of(layout)).config.thinker.hidden_size

    def run(request, start, tokens):
        generator = torch.Generator().manual_seed(100 * request + start)
        inputs = (torch.randn(tokens, width, generator=generator),)
        if name == "talker":
            codes = torch.randint(0, 8448, (tokens,), generator=generator, dtype=torch.int32)
            inputs = (codes if start else torch.full_like(codes, NO_CODE), *inputs)
        return Run(blocks_of(request), start, inputs, torch.randint(0, 60, (3, tokens), generator=generator))

    prefills = [[run(2, 0, 16)], [run(0, 0, 9)], [run(2, 16, 5)], [run(3, 120, 16)]]
    decodes = [[run(2, 21, 1)], [run(2, 22, 1), run(0, 9, 1)], [run(0, 10, 1), run(3, 136, 1)]]
    for runs in prefills + decodes:
        for ours, expected in zip(on_hlo.run(runs), on_cpu.run(runs), strict=True):
            assert relative_error(ours.logits, expected.logits) < TOLERANCE
            if name == "thinker":
                assert relative_error(ours.hidden, expected.hidden) < TOLERANCE
    assert on_hlo.graph.called == set(on_hlo.graph.spec.buckets) - on_hlo.graph.spec.optional


def test_no_nan_passes_from_one_request_to_another(runners_of):
    assert_nan_stays_with_its_request(runners_of("thinker")[0])


def test_a_chunk_scores_as_single_calls_do(runners_of):
    assert_scores_equal_single_calls(*runners_of("thinker"))


@pytest.mark.parametrize("layout", ["7b", "3b"])
def test_four_steps_in_one_call_equal_four_calls(runners_of, layout):
    assert_steps_equal_single_calls(*runners_of("talker", layout))


@pytest.mark.parametrize("grid", [(3, 6, 10), (1, 22, 88)], ids=["several calls", "queries in two parts"])
def test_vision_with_ragged_windows(runners_of, grid):
    pictures = Pictures(noise(math.prod(grid), 1176), grid)
    ours, expected = (complete(runner.encode(pictures)) for runner in runners_of("vision"))
    assert relative_error(ours, expected) < TOLERANCE


def test_audio_with_a_partial_chunk(runners_of):
    ours, expected = (complete(runner.encode(Sound(noise(453, 128)))) for runner in runners_of("audio"))
    assert relative_error(ours, expected) < TOLERANCE


def test_the_dit_passes_the_left_context_between_tiles(runners_of, standin):
    on_hlo, on_cpu = runners_of("dit")
    voice, codes = read_voices(standin, on_cpu.config)["Ethan"], list(range(0, 8194, 155))
    assert len(on_hlo.prepare_whole(codes, voice)) > 1
    state = noise(2 * len(codes), 80)
    ours, expected = (
        complete(runner.change(runner.prepare_whole(codes, voice), evaluation(13), state, row=0))
        for runner in (on_hlo, on_cpu)
    )
    # The mean is mostly the output's bias, which would hide an error.
    assert relative_error(ours - expected.mean(), expected - expected.mean()) < TOLERANCE


def test_the_dit_takes_a_whole_step_for_two_voices_in_one_call(runners_of, standin):
    on_hlo, on_cpu = runners_of("dit")
    chelsie, ethan = read_voices(standin, on_cpu.config).values()
    codes, plain = list(range(0, 8194, 155)), pinned(on_cpu, buckets=on_cpu.buckets[:1])
    # In the second call, each voice goes on from the left context that it left in the first.
    for has_context, first, second in [
        (False, Tile(0, 1, 1), Tile(0, 3, 2)),
        (True, Tile(1, 1, 1), Tile(2, 3, 2)),
    ]:
        first, second = on_cpu.prepare(first, codes, chelsie), on_cpu.prepare(second, codes, ethan)
        frames = second.frames.stop - second.frames.start
        items = [
            TileStep(first, RUNGE_KUTTA[8], noise(24, 80, seed=2 + has_context), 68, has_context),
            TileStep(second, RUNGE_KUTTA[3], noise(frames, 80, seed=1), 12, has_context),
        ]
        for item, change in zip(items, on_hlo.run(items), strict=True):
            expected = complete(
                plain.change([item.tile], item.step, item.state, item.context_row, has_context)
            )
            assert relative_error(change - expected.mean(), expected - expected.mean()) < TOLERANCE
    assert on_hlo.graph.called == {"blocks_4_evaluations_4"}
