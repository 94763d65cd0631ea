import json
from dataclasses import replace

import pytest
import torch

from qwen25_omni_neuron.backends.lowering.cost import Traffic
from qwen25_omni_neuron.components.dit.solver import SOLVERS
from qwen25_omni_neuron.components.settings import make_settings
from qwen25_omni_neuron.diagnostics.lower.projection import device, host
from qwen25_omni_neuron.diagnostics.lower.projection.device import Work, call_seconds
from qwen25_omni_neuron.diagnostics.lower.projection.report import project
from qwen25_omni_neuron.diagnostics.lower.projection.timeline import Timeline, play
from qwen25_omni_neuron.diagnostics.lower.projection.workload import EVALUATIONS, Call, Piece, pieces
from qwen25_omni_neuron.diagnostics.lower.report import GraphReport
from support.hlo_sizes import real_config

CONFIG = real_config("7b")
SETTINGS = make_settings(CONFIG, backend="neuron")

# From `lower` on the 7B: dtype, FLOPs, bytes, collectives and their bytes.
RECORDED = {
    ("thinker", "decode_1x2048"): ("bf16", 3740663808, 3565621772, 57, 1411072),
    ("thinker", "prefill_128x2048"): ("bf16", 444197634048, 3569328648, 57, 103368704),
    ("thinker", "prefill_512x2048"): ("bf16", 1775973040128, 3580536840, 57, 411650048),
    ("talker", "decode_1x2048"): ("bf16", 740802560, 690654992, 49, 205824),
    ("talker", "prefill_128x2048"): ("bf16", 94342070272, 693419528, 49, 22053888),
    ("dit", "blocks_2"): ("f32", 9091940352, 187105996, 44, 17301504),
    ("dit", "blocks_4"): ("f32", 18032885760, 187358188, 44, 34603008),
    ("dit", "blocks_8"): ("f32", 35914776576, 187862572, 44, 69206016),
    ("dit", "blocks_16"): ("f32", 71678558208, 188871340, 44, 138412032),
    ("dit", "blocks_32"): ("f32", 143206121472, 190888876, 44, 276824064),
}
SHORT = ((128, 2048),), ((1, 2048),)
RECORDED_SETTINGS = replace(
    SETTINGS, buckets=type(SETTINGS.buckets)(*SHORT, *SHORT, (), (), (2, 4, 8, 16, 32))
)


def work_of(name):
    dtype, flops, size, count, reduced = RECORDED[name]
    collectives = {"all_reduce": count}, {"all_reduce": reduced}
    return GraphReport(*name, flops, {dtype: flops}, size, Traffic(size, 0, 0, 0, 0), *collectives, []).work


WORKS = {name: work_of(name) for name in RECORDED}


def prefill(tokens):
    """On the line through the two recorded lengths."""
    short, long = (vars(WORKS["thinker", f"prefill_{each}x2048"]).values() for each in (128, 512))
    return Work(*(a + (b - a) * (tokens - 128) / 384 for a, b in zip(short, long, strict=True)))


def dit_on_one_core(frames):
    tile = WORKS["dit", "blocks_32"]
    return Work(4 * tile.bytes, float32_flops=4 * tile.float32_flops * frames / 768)


@pytest.mark.parametrize(
    ("work", "milliseconds"),
    [
        (WORKS["thinker", "decode_1x2048"], 10.3),
        (WORKS["talker", "decode_1x2048"], 3.6),
        (WORKS["talker", "decode_1x2048"], 4.1),
        (prefill(256), 27),
        (prefill(512), 46),
        (prefill(1024), 81),
        (dit_on_one_core(1024), 62.4),
    ],
)
def test_each_published_timing_lies_in_its_range(work, milliseconds):
    best, worst = (round(1e3 * each, 1) for each in call_seconds(work))  # as finely as they were published
    assert best <= milliseconds <= worst < 1.15 * best


def test_no_fit_beats_the_chip():
    assert (device.fits()[:, :3] > 1).all()
    assert (device.fits()[:, 3:] > -1e-20).all()


@pytest.mark.parametrize("quality", SOLVERS)
def test_evaluations_are_the_solvers(quality):
    def velocity(_, state):
        yield
        return state

    assert len(list(SOLVERS[quality](velocity, torch.zeros(1)))) == EVALUATIONS[quality]


def test_the_default_stream_starts_early_and_wastes_little():
    whole, streamed = (pieces(CONFIG.of("dit"), SETTINGS.buckets.dit, each) for each in (False, True))
    blocks = [sum(tile.size for piece in each for tile in piece.tiles) for each in (whole, streamed)]
    assert streamed[0].codes_wanted <= 24
    assert blocks[0] < blocks[1] <= 1.5 * blocks[0]


def test_a_whole_reply_takes_the_sum_of_its_calls():
    projection = project(WORKS, CONFIG, RECORDED_SETTINGS)
    counts = {
        ("thinker", "prefill_128x2048"): 1,
        ("thinker", "decode_1x2048"): 30,
        ("talker", "prefill_128x2048"): 1,
        ("talker", "decode_1x2048"): 450,
        ("dit", "blocks_8"): 36,
        ("dit", "blocks_32"): 36,
    }
    for end, factor in enumerate(projection.speech[0].real_time_factor.total):
        extra = host.HOST_SECONDS_A_CALL[end]
        seconds = sum(count * (projection.calls[name][end] + extra) for name, count in counts.items())
        assert factor == pytest.approx(seconds / 9 + host.VOCODER_CORE_SECONDS / host.HOST_CORES[end])


@pytest.mark.parametrize(("core_seconds", "barred_by"), [(3.0, ["talker", "vocoder"]), (0.6, ["talker"])])
def test_it_names_what_bars_the_target(monkeypatch, core_seconds, barred_by):
    monkeypatch.setattr(host, "VOCODER_CORE_SECONDS", core_seconds)
    factor = project(WORKS, CONFIG, RECORDED_SETTINGS).speech[2].real_time_factor
    others = factor.stages["thinker"].best + factor.stages["dit"].best
    assert factor.barred_by == barred_by
    assert factor.host_cores_needed == pytest.approx(core_seconds / 0.15)
    assert others + 50 * factor.talker_step_seconds_needed.best == pytest.approx(0.15)


def test_first_audio_awaits_the_text_and_the_preview():
    piece = Piece([], codes_wanted=2, frames=24, provisional_frames=24)
    calls = {
        "thinker": [Call(100)] * 9,
        "talker": [Call(10, needs) for needs in range(2, 9)],
        "dit": [Call(1, 2)] * 3 + [Call(1, 2, piece)],
    }
    # Thinker twice, Talker, Thinker, Talker, and the DiT four times.
    timeline = play(calls, vocoder_seconds_a_frame=0.01)
    assert timeline.before_audio == pytest.approx({"thinker": 300, "talker": 20, "dit": 4, "vocoder": 0.48})
    assert timeline.chunks == [pytest.approx((324.48, 0.24))]


@pytest.mark.parametrize(("arrivals", "silence"), [((1, 2, 2.5), 0), ((1, 2.5, 3.75), 0.75)])
def test_a_late_chunk_is_silence(arrivals, silence):
    assert Timeline({}, chunks=[(arrival, 1) for arrival in arrivals]).silence == silence


def test_the_report_calls_itself_a_projection():
    projection = project(WORKS, CONFIG, RECORDED_SETTINGS)
    report = json.loads(json.dumps(projection.as_json()))
    assert str(projection).startswith("Projection, not a measurement")
    assert len(report["calls"]) == len(WORKS)
    assert [(each["quality"], each["streamed"]) for each in report["speech"]] == [
        (quality, streamed) for quality in ("high", "fast") for streamed in (False, True)
    ]


@pytest.mark.parametrize(
    ("absent", "changes"), [("dit", {}), (None, {"tensor_parallel_size": 2}), (None, {"max_model_len": 64})]
)
def test_a_build_outside_the_method_gets_a_reason_and_no_figure(absent, changes):
    works = {name: work for name, work in WORKS.items() if name[0] != absent}
    assert "It needs TP=4" in str(project(works, CONFIG, replace(RECORDED_SETTINGS, **changes)))
