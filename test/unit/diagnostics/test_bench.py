"""What `bench` reports, and that both sides do the same work. Nothing here depends on speed."""

import json
import re
import subprocess
import sys
import weakref
from contextlib import closing
from itertools import accumulate
from xml.etree import ElementTree

import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron.backends.cpu.backend import LocalGraph
from qwen25_omni_neuron.cli.main import cli
from qwen25_omni_neuron.compilation.recipes import graph_spec
from qwen25_omni_neuron.diagnostics.bench import (
    buckets,
    decode,
    host,
    machine,
    requests,
    token2wav,
    turn,
    vocoder,
    voices,
)
from qwen25_omni_neuron.diagnostics.bench.plan import Plan
from qwen25_omni_neuron.diagnostics.bench.report import Row
from qwen25_omni_neuron.diagnostics.bench.sections import bench_model
from qwen25_omni_neuron.diagnostics.reference import load_reference
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.errors import CompiledModelError, InputError
from qwen25_omni_neuron.progress import Progress

QUIET = Progress(False)


@pytest.fixture(scope="module", autouse=True)
def little_work():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "MATMUL_SHAPES", [(8, 64, 64)])
        patch.setattr(machine, "STREAMED_BYTES", 1 << 20)
        patch.setattr(requests, "BATCH_TOKENS", 6)
        patch.setattr(requests, "SPOKEN_TOKENS", 6)
        patch.setattr(turn, "SPOKEN_TOKENS", 6)
        patch.setattr(token2wav, "WARM_UP_FRAMES", 4)
        patch.setattr(host, "ROUNDS", 1)
        patch.setattr(host, "TOKENS", 6)
        patch.setattr(buckets, "MOST_CALLS", 1)
        patch.setattr(vocoder, "ROUNDS", 1)
        patch.setattr(vocoder, "free_cores", lambda drives_neuron: 2)
        yield


@pytest.fixture
def model(compiled):
    with closing(Model(compiled, QUIET)) as opened:
        yield opened


def run_bench(compiled, *flags):
    arguments = ["bench", str(compiled), "--speech-seconds", "0.3", *flags]
    return CliRunner().invoke(cli, arguments, catch_exceptions=False)


def bench(compiled, *flags):
    return run_bench(compiled, *flags).stdout


@pytest.fixture(scope="module")
def report(compiled):
    return json.loads(bench(compiled, "--against", "transformers", "--json"))


def test_a_full_run_has_every_row(report):
    rows = {row["work"]: row for row in report["rows"]}
    high, fast, dit, bigvgan, *_ = rows.values()
    shares = ["DiT alone", "Thinker decode", "Talker decode"]
    assert len(rows) == 8
    assert [name for name, row in rows.items() if row["share"]] == shares
    assert all(row["ratio"] == row["baseline_seconds"] / row["seconds"] for row in rows.values())
    assert high["seconds"] == dit["seconds"] + bigvgan["seconds"]
    assert high["baseline_seconds"] == fast["baseline_seconds"]
    assert high["snr_db"] >= 60 > fast["snr_db"]


def test_the_request_is_spoken(report):
    request = report["request"]
    assert request["speech_seconds"] == pytest.approx(0.3)
    assert request["real_time_factor"] == request["timings"]["total"] / request["speech_seconds"]
    assert {"thinker", "talker", "dit", "vocoder", "first_token", "first_audio"} <= set(request["timings"])


def test_the_turn_is_a_follow_up_that_computes_only_what_is_new(report):
    timed = report["turn"]
    assert min(timed["new_tokens"], timed["cached_tokens"]) > 3 * 25 > timed["new_tokens"] / 2
    assert timed["ready"] == 0.128 + timed["first_audio"]
    assert timed["voice_to_voice"] == max(0.512, timed["ready"])


def test_the_host_rows_are_set_against_a_greedy_token(report):
    greedy, *sampled, code = report["host"]
    assert len(sampled) == len(host.SAMPLING) + 1
    assert "JSON schema" in sampled[-1]["work"]
    assert all(row["against_greedy"] == row["seconds"] / greedy["seconds"] for row in sampled)
    assert (code["work"], code["against_greedy"]) == ("Speech code", None)


def test_the_host_rows_run_each_graph_once_and_no_token2wav(compiled, monkeypatch, dirty_memory):
    calls, call = [], LocalGraph.__call__

    def counted(graph, bucket, *inputs):
        calls.append((graph.spec.component, bucket))
        return call(graph, bucket, *inputs)

    monkeypatch.setattr(LocalGraph, "__call__", counted)
    assert "At worst a token costs" in bench(compiled, "--only", "host")
    assert len(calls) == len(set(calls))
    assert {component for component, _ in calls} == {"thinker", "talker"}


def test_the_host_rows_load_only_the_decoders(compiled):
    progress = run_bench(compiled, "--only", "host").stderr
    assert set(re.findall(r"Loading (\w+)", progress)) == {"thinker", "talker"}


def test_voices_plays_that_many_streams_and_nothing_else(compiled):
    report = json.loads(bench(compiled, "--voices", "3", "--speech-quality", "live", "--json"))
    assert [each["speech_seconds"] for each in report["voices"]] == pytest.approx([0.3] * 3)
    assert all(0 <= each["arrival"] <= 0.3 and each["first_audio"] > 0 for each in report["voices"])
    assert report["settings"]["speech_quality"] == "live"
    assert not (report["rows"] or report["request"] or report["host"])


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), min_size=1))
def test_the_gapless_start_is_the_first_at_which_every_chunk_comes_in_time(steps):
    waits, lengths = zip(*steps, strict=True)
    chunks = list(zip(accumulate(waits), lengths, strict=True))
    heard = voices.play(0, chunks)
    assert heard.gapless_start == max(came - sum(lengths[:at]) for at, (came, _) in enumerate(chunks))
    assert bool(heard.gaps) == (heard.gapless_start > heard.first_audio)


def test_a_silent_stream_has_no_start():
    assert voices.play(0, []).gapless_start is None


def test_each_bucket_is_timed_beside_its_projection(compiled, model, monkeypatch):
    monkeypatch.setattr(buckets, "projected_seconds", lambda *_: {("dit", "blocks_2"): (0.001, 0.002)})
    lines = bench(compiled, "--only", "buckets").splitlines()
    cells = {tuple(line.split()[:2]): line.split(maxsplit=5)[2:] for line in lines}
    for name in model.settings.components:
        assert all(
            cells[name, each][0] == "cpu" for each in graph_spec(name, model.config, model.settings).buckets
        )
    assert cells["dit", "blocks_2"][-1] == "1.0 ms to 2.0 ms"
    assert "says nothing about the projection" in lines[-1]


def test_buckets_are_timed_without_torch_xla(build, standin, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    report = json.loads(bench(build(standin, components=["thinker"]), "--only", "buckets", "--json"))
    assert {each["projected_trn2_seconds"] for each in report["buckets"]} == {None}
    assert "torch-xla" in report["notes"][0]


def test_the_chart_has_a_bar_for_each_ratio(report, tmp_path, pytestconfig):
    source, out = tmp_path / "bench.json", tmp_path / "chart.svg"
    source.write_text(json.dumps({**report, "machine": {"cpu": "<A&B>", "threads": 1}}))
    script = pytestconfig.rootpath / "perf_test" / "chart.py"
    subprocess.run([sys.executable, script, source, "--out", out], check=True)
    bars = ElementTree.parse(out).findall("{*}rect[@x]")
    widths, ratios = [float(bar.get("width")) for bar in bars], [row["ratio"] for row in report["rows"]]
    assert widths == pytest.approx([ratio * max(widths) / max(ratios) for ratio in ratios], abs=0.2)


def test_a_few_evaluations_are_scaled(model, monkeypatch):
    monkeypatch.setattr(token2wav, "timed", lambda call: (call(), 1.0))
    ours, theirs = token2wav.our_timings(model, 5, 2), token2wav.their_timing(model, 5, 2)
    assert (ours["high"].dit_seconds, ours["fast"].dit_seconds) == (18, 4.5)  # one reading for both
    assert theirs.dit_seconds == 36  # a reading for each


def test_a_scaled_run_says_so_and_gives_no_snr(compiled):
    text = bench(compiled, "--only", "speech", "--evaluations", "1", "--against", "transformers")
    assert "scaled to 36 and 9" in text
    assert "dB" not in text
    assert "target" not in text.lower()
    assert "decode" not in text


@pytest.mark.parametrize("name", ["thinker", "talker"])
def test_both_sides_decode_the_same_rows(model, name):
    with load_reference(model.weights.source(name), name) as module:
        ours, theirs = decode.our_feed(model, name), decode.their_feed(model, name, module)
        for rows in [(0, 32), (32, 33), (33, 34)]:
            torch.testing.assert_close(ours(*rows), theirs(*rows), atol=1e-3, rtol=1e-3)
        linears = [each.weight.numel() for each in module.modules() if isinstance(each, torch.nn.Linear)]
    assert decode.decode_weights(model.config.of(name)) == sum(linears)


@pytest.mark.parametrize("frames", [10, 48, 70])
def test_useful_flops_follow_the_references_layers(model, frames):
    config = model.config.of("dit")
    block = torch.arange(frames) // config.block_size
    gap, products = block[None] - block[:, None], 0
    with load_reference(model.checkpoint, "dit") as dit:
        for layer in dit.transformer_blocks:
            weights = [*layer.attn.parameters(), *layer.ff.parameters()]
            visible = (gap >= -layer.look_backward_block) & (gap <= layer.look_ahead_block)
            products += frames * sum(weight.numel() for weight in weights if weight.ndim == 2)
            products += 2 * int(visible.sum()) * layer.attn.inner_dim
    assert token2wav.dit_flops(config, frames) == 2 * 2 * products


def test_ours_is_freed_before_the_reference_is_loaded(compiled, monkeypatch):
    graphs, alive = [], []

    class Watched(Model):
        def runner(self, name):
            graphs.append(weakref.ref(super().runner(name).graph))
            return super().runner(name)

    def load(source, name):
        alive.append(sum(graph() is not None for graph in graphs))
        return load_reference(source, name)

    monkeypatch.setattr(decode, "load_reference", load)
    plan = Plan(only=("decode",), against_transformers=True)
    bench_model(lambda: Watched(compiled, QUIET), plan, QUIET)
    assert graphs
    assert alive == [0, 0]


def test_a_text_build_in_bfloat16_leaves_speech_out(build, standin):
    compiled = build(standin, components=["thinker"], dtype="bfloat16")
    text = bench(compiled, "--against", "transformers")
    assert all(words in text for words in ["has no dit", "first token", "Thinker decode"])
    assert "first audio" not in text
    with pytest.raises(CompiledModelError, match="needs dit"):
        bench(compiled, "--only", "speech")
    with pytest.raises(CompiledModelError, match="needs dit"):
        bench(compiled, "--voices", "2")


@pytest.mark.parametrize(
    ("figures", "met"),
    [
        ({"baseline_seconds": 1, "share": 0.9, "share_target": 0.85}, True),
        ({"baseline_seconds": 1, "share": 0.5, "share_target": 0.85}, False),
        ({"share": 0.5, "share_target": 0.85}, None),
        ({"baseline_seconds": 3, "snr_db": 59, "snr_target": 60}, False),
        ({"baseline_seconds": 3, "snr_target": 60}, None),
    ],
)
def test_a_target_is_met_only_on_evidence(figures, met):
    assert Row(work="any", seconds=1, ratio_target=2, **figures).met is met


@pytest.mark.parametrize(
    "flags",
    [
        ("--only", "talk"),
        ("--only", ""),
        ("--evaluations", "0"),
        ("--speech-seconds", "nan"),
        ("--voices", "0"),
        ("--voices", "257"),
    ],
)
def test_a_bad_flag_is_refused_before_the_folder_is_read(tmp_path, flags):
    with pytest.raises(InputError) as refusal:
        bench(tmp_path / "absent", *flags)
    assert refusal.value.code == "invalid_option"
