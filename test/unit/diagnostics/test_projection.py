import json
from dataclasses import replace

import pytest
import torch

from qwen25_omni_neuron.components.dit.solver import SOLVERS
from qwen25_omni_neuron.components.settings import make_settings
from qwen25_omni_neuron.diagnostics.lower.projection import costs
from qwen25_omni_neuron.diagnostics.lower.projection.costs import Work, call_seconds
from qwen25_omni_neuron.diagnostics.lower.projection.report import project
from qwen25_omni_neuron.diagnostics.lower.projection.timeline import Timeline, play
from qwen25_omni_neuron.diagnostics.lower.projection.workload import EVALUATIONS, Piece, PlannedCall, pieces
from qwen25_omni_neuron.diagnostics.lower.report import lowering_report
from qwen25_omni_neuron.progress import Progress
from support.hlo_sizes import real_config

CONFIG = real_config("7b")
DEFAULTS = make_settings(CONFIG, backend="neuron", components="thinker,talker,dit")
# Only the buckets that the projected request uses, and the published prefill lengths.
SETTINGS = replace(
    DEFAULTS,
    buckets=replace(
        DEFAULTS.buckets,
        thinker_prefill=tuple((tokens, 2048) for tokens in (128, *costs.THINKER_PREFILLS)),
        thinker_decode=((1, 2048),),
        talker_prefill=((128, 2048),),
        talker_decode=((1, 2048),),
    ),
)

# Layers, width, MLP width, query heads and vocabulary. Each has 8 KV heads, and heads of size 128.
OTHER_DECODERS = {
    "Qwen3-1.7B": (28, 2048, 6144, 16, 151936),
    "Voxtral-Mini-3B": (30, 3072, 8192, 32, 131072),
    "Ministral-3-3B": (26, 3072, 9216, 32, 131072),
    "Mistral-7B-v0.3": (32, 4096, 14336, 32, 32768),
}


@pytest.fixture(scope="module")
def works():
    """What `lower` counts in today's graphs of the 7B."""
    graphs = lowering_report(CONFIG, SETTINGS, Progress(False)).graphs
    return {(graph.component, graph.bucket): graph.work for graph in graphs}


def decode_step(layers, width, mlp, heads, vocabulary, cores, kv_heads=8):
    """One core's work, counted as `lower` counts ours, with a cache of 2,048."""
    matrices = (layers * width * (2 * 128 * (heads + kv_heads) + 3 * mlp) + width * vocabulary) / cores
    cache, attention = (layers * 2 * 2048 * 128 * count / cores for count in (kv_heads, heads))
    collectives = (2 * layers + 1, 4 * (2 * layers * width + vocabulary)) if cores > 1 else (0, 0)
    return Work(2 * (matrices + cache), 2 * (matrices + attention), 0, *collectives)


def test_the_fit_uses_the_work_of_todays_graphs(works):
    tile = works["dit", "blocks_32"]  # a quarter of the work on 768 frames
    pairs = [
        (costs.THINKER_STEP, works["thinker", "decode_1x2048"]),
        *((step, works["talker", "decode_1x2048"]) for step in costs.TALKER_STEPS),
        *((each, works["thinker", f"prefill_{n}x2048"]) for n, each in costs.THINKER_PREFILLS.items()),
        (costs.DIT_EVALUATION, Work(4 * tile.bytes, float32_flops=4 * tile.float32_flops * 1024 / 768)),
    ]
    for (recorded, _), counted in pairs:
        assert vars(recorded) == pytest.approx(vars(counted), rel=0.005)  # some are recorded to two digits


def test_a_decoders_sizes_give_the_work_that_lowering_counts(works):
    from_sizes = decode_step(28, 3584, 18944, 28, 152064, cores=4, kv_heads=4)
    assert vars(from_sizes) == pytest.approx(vars(works["thinker", "decode_1x2048"]), rel=0.001)


@pytest.fixture
def assert_documented(pytestconfig):
    """The model misses some timings. So no tolerance is set, and the page must state each miss exactly."""

    def check(name, published, projected):
        best, worst = (1e3 * each for each in projected)
        miss = min(max(published, best), worst) / published - 1
        verdict = f"{abs(miss):.0%} too {'slow' if miss > 0 else 'fast'}" if miss else "In range"
        row = f"| {name} | {published:g} | {best:.1f} to {worst:.1f} | {verdict} |"
        assert row in (pytestconfig.rootpath / "docs/projection.md").read_text().splitlines(), row

    return check


@pytest.mark.parametrize("tokens", costs.THINKER_PREFILLS)
def test_a_prefill_is_projected_from_the_other_two(assert_documented, tokens):
    work, seconds = costs.THINKER_PREFILLS[tokens]
    others = tuple(each for each in costs.THINKER_PREFILLS if each != tokens)
    assert_documented(f"Thinker prefill of {tokens:,} tokens", 1e3 * seconds, call_seconds(work, others))


@pytest.mark.parametrize(
    ("name", "cores", "milliseconds"),
    [
        ("Qwen3-1.7B", 4, 4.9),
        ("Voxtral-Mini-3B", 4, 6.5),
        ("Ministral-3-3B", 4, 7.5),
        ("Mistral-7B-v0.3", 4, 10.3),
        ("Qwen3-1.7B", 1, 9.0),
        ("Voxtral-Mini-3B", 1, 15.2),
    ],
)
def test_other_decoders_are_projected_from_their_sizes(assert_documented, name, cores, milliseconds):
    work = decode_step(*OTHER_DECODERS[name], cores)
    assert_documented(f"{name} step, TP={cores}", milliseconds, call_seconds(work))


def test_no_fit_beats_the_chip():
    factors = costs.fits(tuple(costs.THINKER_PREFILLS))
    assert (factors[:, :3] > 1).all()
    assert (factors[:, 3:] > -1e-20).all()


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


def test_a_whole_reply_takes_the_sum_of_its_calls(works):
    projection = project(works, CONFIG, SETTINGS)
    counts = {
        ("thinker", "prefill_128x2048"): 1,
        ("thinker", "decode_1x2048"): 30,
        ("talker", "prefill_128x2048"): 1,
        ("talker", "decode_1x2048"): 450,
        ("dit", "blocks_8"): 36,
        ("dit", "blocks_32"): 36,
    }
    for end, factor in enumerate(projection.speech[0].real_time_factor.total):
        extra = costs.HOST_SECONDS_A_CALL[end]
        seconds = sum(count * (projection.calls[name][end] + extra) for name, count in counts.items())
        assert factor == pytest.approx(seconds / 9 + costs.VOCODER_CORE_SECONDS / costs.HOST_CORES[end])


@pytest.mark.parametrize(("core_seconds", "barred_by"), [(3.0, ["talker", "vocoder"]), (0.6, ["talker"])])
def test_the_json_names_the_stages_that_exceed_its_target(works, monkeypatch, core_seconds, barred_by):
    monkeypatch.setattr(costs, "VOCODER_CORE_SECONDS", core_seconds)
    factor = project(works, CONFIG, SETTINGS).speech[2].real_time_factor
    others = factor.stages["thinker"].best + factor.stages["dit"].best
    assert factor.barred_by == barred_by
    assert factor.host_cores_needed == pytest.approx(core_seconds / 0.15)
    assert others + 50 * factor.talker_step_seconds_needed.best == pytest.approx(0.15)


def test_first_audio_awaits_the_text_and_the_preview():
    piece = Piece([], codes_wanted=2, frames=24, provisional_frames=24)
    calls = {
        "thinker": [PlannedCall(100)] * 9,
        "talker": [PlannedCall(10, needs) for needs in range(2, 9)],
        "dit": [PlannedCall(1, 2)] * 3 + [PlannedCall(1, 2, piece)],
    }
    # Thinker twice, Talker, Thinker, Talker, and the DiT four times.
    timeline = play(calls, vocoder_seconds_a_frame=0.01)
    assert timeline.before_audio == pytest.approx({"thinker": 300, "talker": 20, "dit": 4, "vocoder": 0.48})
    assert timeline.chunks == [pytest.approx((324.48, 0.24))]


@pytest.mark.parametrize(("arrivals", "silence"), [((1, 2, 2.5), 0), ((1, 2.5, 3.75), 0.75)])
def test_a_late_chunk_is_silence(arrivals, silence):
    assert Timeline({}, chunks=[(arrival, 1) for arrival in arrivals]).silence == silence


def test_the_report_calls_itself_a_projection(works):
    projection = project(works, CONFIG, SETTINGS)
    report = json.loads(json.dumps(projection.as_json()))
    assert str(projection).startswith("Projection, not a measurement")
    assert "target" not in str(projection)
    assert len(report["calls"]) == len(works)
    assert [(each["quality"], each["streamed"]) for each in report["speech"]] == [
        (quality, streamed) for quality in ("high", "fast") for streamed in (False, True)
    ]


@pytest.mark.parametrize(
    ("absent", "changes"), [("dit", {}), (None, {"tensor_parallel_size": 2}), (None, {"max_model_len": 64})]
)
def test_a_build_outside_the_method_gets_a_reason_and_no_figure(works, absent, changes):
    works = {name: work for name, work in works.items() if name[0] != absent}
    assert "It needs TP=4" in str(project(works, CONFIG, replace(SETTINGS, **changes)))
