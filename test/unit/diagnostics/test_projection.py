"""The cost model: the work that it reads from a graph, and its fit to published timings."""

from dataclasses import replace

import pytest

from qwen25_omni_neuron.components.settings import make_settings
from qwen25_omni_neuron.diagnostics.lower.projection import costs
from qwen25_omni_neuron.diagnostics.lower.projection.costs import Workload, fitted_seconds
from qwen25_omni_neuron.diagnostics.lower.projection.overheads import Launches, call_time
from qwen25_omni_neuron.diagnostics.lower.report import lower_graphs, projected_seconds
from qwen25_omni_neuron.progress import Progress
from support.hlo_sizes import real_config

CONFIG = real_config("7b")
DEFAULTS = make_settings(
    CONFIG, backend="neuron", components="thinker,talker,dit", max_num_seqs=4, speech_dtype="float32"
)
SETTINGS = replace(
    DEFAULTS,
    buckets=replace(
        DEFAULTS.buckets,
        thinker_prefill=((256, 2048),),
        thinker_decode=((1, 2048),),
        talker_prefill=(),
        talker_decode=((1, 2048),),
        talker_steps=((1, 2048),),
        dit=(32,),
        dit_steps=(),
    ),
)
TIMINGS = costs.STEP_TIMINGS | costs.PREFILL_TIMINGS


@pytest.fixture(scope="module")
def works():
    """What `lower` counts in today's graphs of the 7B."""
    _, graphs = lower_graphs(CONFIG, SETTINGS, SETTINGS.components, Progress(False))
    return {name: graph.work for name, graph in graphs.items()}


@pytest.mark.parametrize(
    ("timing", "graph"),
    [
        ("Thinker step", ("thinker", "decode_1x2048")),
        ("Talker step", ("talker", "decode_1x2048")),
        ("Thinker prefill of 256", ("thinker", "prefill_256x2048")),
    ],
)
def test_the_fit_uses_the_work_of_todays_graphs(works, timing, graph):
    assert vars(TIMINGS[timing].work) == pytest.approx(
        vars(replace(works[graph], uploaded=0, downloaded=0)), rel=0.005
    )


def test_the_dits_timing_has_the_work_of_todays_graph(works):
    tile = works["dit", "blocks_32"]  # all the weights, and a quarter of the work on 768 frames
    counted = tile.bytes, tile.layers, 4 * tile.float32_flops * 1024 / 768
    recorded = costs.DIT.work
    assert (recorded.bytes, recorded.layers, recorded.float32_flops) == pytest.approx(counted, rel=0.02)


def test_four_steps_in_a_call_do_four_times_the_work(works):
    one, four = (works["talker", f"{kind}_1x2048"] for kind in ("decode", "steps"))
    for term in ("bytes", "layers", "narrow_flops", "collectives"):
        assert getattr(four, term) == pytest.approx(4 * getattr(one, term), rel=0.01)
    # They save the fixed cost if that is for each call, and nothing if it is for each layer.
    assert fitted_seconds(four).best < 3.3 * fitted_seconds(one).best
    assert fitted_seconds(four).worst > 4 * fitted_seconds(one).best


def test_each_core_gets_the_inputs_and_one_returns_the_outputs(works):
    rows, logits = 256 * 3584 * 2, 152064 * 2
    tables = 2 * 256 * 128 * 2
    work = works["thinker", "prefill_256x2048"]
    assert (work.uploaded, work.downloaded) == pytest.approx((rows + tables, rows + logits), rel=0.01)


def test_a_call_on_neuron_adds_a_slowdown_its_copies_and_a_handover_to_the_fit():
    work = Workload(1e9, 24, uploaded=128e6, downloaded=36e6)
    best, worst = fitted_seconds(work)
    expected = best + 10e-3 + 10e-3 + 0.1e-3, 1.2 * worst + 40e-3 + 10e-3 + 0.2e-3
    assert [call_time(work, None, end).seconds for end in (0, 1)] == pytest.approx(expected)


def test_a_native_call_pays_for_its_own_launches_and_fences_and_not_for_nxds():
    work = Workload(1e9, 24)
    one, nine = Launches(1, 0, 0, 0, 2, frozenset()), Launches(9, 1, 2, 100, 2, frozenset())
    assert fitted_seconds(work).best - call_time(work, one, 0).work == pytest.approx(1.3e-3, rel=0.1)
    step, chunk = call_time(work, one, 1), call_time(work, nine, 1)
    assert (step.launches, step.fences, step.change) == pytest.approx((1.35e-3, 0, 0.3e-3))
    assert chunk.launches == pytest.approx(8 * 1.04e-3 + 0.15e-3 + 0.3e-3 + 0.31e-3)
    assert (chunk.fences, chunk.change, chunk.copies) == pytest.approx((2 * 0.61e-3, 0, 0.3e-3))


@pytest.mark.parametrize("name", TIMINGS)
def test_the_page_states_how_each_timing_is_projected_from_the_others(pytestconfig, name):
    """The model misses some timings. So no tolerance is set, and the page must state each miss exactly."""
    published = 1e3 * TIMINGS[name].seconds
    best, worst = (1e3 * each for each in fitted_seconds(TIMINGS[name].work, left_out=name))
    miss = min(max(published, best), worst) / published - 1
    verdict = f"{abs(miss):.0%} too {'slow' if miss > 0 else 'fast'}" if abs(miss) >= 0.005 else "In range"
    row = f"| {name} | {published:g} | {best:.1f} to {worst:.1f} | {verdict} |"
    assert row in (pytestconfig.rootpath / "docs/projection.md").read_text().splitlines(), row


def test_no_reading_beats_the_chip():
    limits = {"bytes": 2.9e12, "wide_flops": 667e12, "narrow_flops": 667e12, "float32_flops": 181e12}
    for row in costs.fits():
        for term, seconds in zip(costs.TERMS, row, strict=True):
            assert seconds > (costs.CORES / limits[term] if term in limits else -1e-18)


def test_the_graphs_of_a_cpu_build_are_projected_too(omni):
    model = omni.engine.model
    settings = replace(model.settings, components=("audio",))
    seconds = projected_seconds(model.config, settings, Progress(False))
    assert [name for name, _ in seconds] == ["audio", "audio"]
    assert all(0 < best < worst for best, worst in seconds.values())
