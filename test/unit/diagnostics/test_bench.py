"""What `bench` reports, and that both sides do the same work. Nothing here depends on speed."""

import json
import re
import subprocess
import sys
import weakref
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import accumulate
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron.backends.catalog import BACKENDS
from qwen25_omni_neuron.cli.main import cli
from qwen25_omni_neuron.compilation.recipes import graph_spec
from qwen25_omni_neuron.diagnostics import reference
from qwen25_omni_neuron.diagnostics.bench import (
    buckets,
    decode,
    host,
    machine,
    reply,
    requests,
    token2wav,
    turn,
    vocoder,
    voices,
)
from qwen25_omni_neuron.diagnostics.bench.plan import BenchPlan
from qwen25_omni_neuron.diagnostics.bench.report import Row
from qwen25_omni_neuron.diagnostics.bench.sections import bench_model
from qwen25_omni_neuron.diagnostics.reference import load_reference
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.stages import talker
from qwen25_omni_neuron.errors import CompiledModelError, InputError
from qwen25_omni_neuron.progress import Progress
from support.gpu_double import GpuBackend, PretendGpu
from support.spying import calls_of_any_model

QUIET = Progress(False)


@pytest.fixture(scope="module", autouse=True)
def little_work():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "MATMUL_SHAPES", [(8, 64, 64)])
        patch.setattr(machine, "STREAMED_BYTES", 1 << 20)
        patch.setattr(requests, "BATCH_TOKENS", 6)
        patch.setattr(requests, "SPOKEN_TOKENS", 6)
        patch.setattr(turn, "SPOKEN_TOKENS", 6)
        patch.setattr(reply, "SPOKEN_TOKENS", 6)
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
    brief = [] if "--speech-seconds" in flags else ["--speech-seconds", "0.3"]
    arguments = ["bench", str(compiled), *brief, *flags]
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
    assert timed["ready"] == 0.096 + timed["first_audio"]
    assert timed["voice_to_voice"] == max(0.512, timed["ready"])


def test_the_host_rows_are_set_against_a_greedy_token(report):
    greedy, *sampled, code = report["host"]
    assert len(sampled) == len(host.SAMPLING) + 1
    assert "JSON schema" in sampled[-1]["work"]
    assert all(row["against_greedy"] == row["seconds"] / greedy["seconds"] for row in sampled)
    assert (code["work"], code["against_greedy"]) == ("Speech code", None)


def test_the_host_rows_run_each_graph_once_and_no_token2wav(compiled, monkeypatch, dirty_memory):
    calls = calls_of_any_model(monkeypatch)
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

    def load(*arguments):
        alive.append(sum(graph() is not None for graph in graphs))
        return load_reference(*arguments)

    monkeypatch.setattr(decode, "load_reference", load)
    plan = BenchPlan(only=("decode",), against_transformers=True)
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


@pytest.fixture
def replies(monkeypatch):
    """The prompt's tokens, the new tokens and the samples of each reply, of ours and of transformers'."""
    seen, whole = {"ours": [], "theirs": []}, reference.modeling.Qwen2_5OmniForConditionalGeneration
    our_generate, their_generate = reply.Omni.generate, whole.generate

    def ours(omni, *arguments, **options):
        made = our_generate(omni, *arguments, **options)
        seen["ours"].append((made.usage.prompt_tokens, len(made.token_ids), len(made.audio)))
        return made

    def theirs(model, input_ids, **options):
        # Left to itself, this Thinker would end at once, and this Talker would too or else crash the DiT.
        model.thinker.generation_config.eos_token_id = 5
        model.thinker.lm_head.register_forward_hook(
            lambda *call: call[2].index_fill(-1, torch.tensor(5), 1e4)
        )
        beyond = torch.arange(model.token2wav.config.dit_config.num_embeds + 1, model.talker.codebook_size)
        model.talker.codec_head.register_forward_hook(lambda *call: call[2].index_fill(-1, beyond, 1e4))
        ids, audio = their_generate(model, input_ids, **options)
        seen["theirs"].append((input_ids.shape[1], ids.shape[1] - input_ids.shape[1], audio.numel()))
        return ids, audio

    monkeypatch.setattr(reply.Omni, "generate", ours)
    monkeypatch.setattr(whole, "generate", theirs)
    return seen


def end_our_speech_after(codes, monkeypatch):
    def ending(model, generator, temperature, end_codes):
        draws = iter([*[7] * codes, end_codes[0]])
        return lambda _logits: next(draws)

    monkeypatch.setattr(talker, "_code_sampler", ending)


@pytest.mark.parametrize("codes", [15, 3])
def test_both_sides_make_a_reply_of_the_same_size_whatever_the_weights(compiled, replies, monkeypatch, codes):
    if codes < 15:
        end_our_speech_after(codes, monkeypatch)
    (row,) = json.loads(bench(compiled, "--only", "reply", "--json"))["rows"]
    assert replies["ours"][-1] == replies["theirs"][-1]
    assert replies["ours"][-1][1:] == (6, codes * 480)
    assert (row["work"], row["ratio_target"]) == ("Spoken reply", None)
    assert row["ratio"] > 0


def test_a_reply_without_sound_has_no_row(compiled, monkeypatch):
    end_our_speech_after(0, monkeypatch)
    report = json.loads(bench(compiled, "--only", "reply", "--json"))
    assert not report["rows"]
    assert "too short to speak" in report["notes"][0]


def test_the_whole_reference_speaks_as_from_pretrained_does(model, reference_of):
    ids = model.prompts.build([{"role": "user", "content": "Hello"}], speaking=True).token_ids[None].long()

    def speak(whole):
        torch.manual_seed(0)
        limits = {"thinker_max_new_tokens": 4, "talker_max_new_tokens": 6}
        return whole.generate(ids, attention_mask=torch.ones_like(ids), **limits)

    with reference.load_whole_reference(model.weights, "cpu", torch.float32) as whole:
        torch.testing.assert_close(speak(whole), speak(reference_of("7b").model))


@pytest.mark.parametrize(("amx", "dtype"), [(False, "float32"), (True, "bfloat16")])
def test_the_vocoder_is_reported_in_the_precision_that_it_runs_in(build, standin, monkeypatch, amx, dtype):
    monkeypatch.setattr("qwen25_omni_neuron.components.protocol.has_amx", lambda: amx)
    compiled = build(standin, speech_dtype="bfloat16")
    plan = BenchPlan(only=("speech",), speech_seconds=0.3, evaluations=1)
    report = bench_model(lambda: Model(compiled, QUIET), plan, QUIET)
    assert f"DiT in bfloat16, vocoder in {dtype}" in str(report)
    assert ("without AMX" in str(report)) != amx
    assert report.rows[-1].ratio_target == token2wav.TARGETS[dtype]["vocoder"]
    assert (report.rows[0].ratio_target is not None) == amx


@pytest.fixture
def gpu(monkeypatch):
    """A pretended GPU's log: what was loaded for transformers, and each emptying of CUDA's cache."""
    events = []

    @contextmanager
    def load(source, name, *where):
        with load_reference(source, name, *where) as module:
            (device,) = {each.device.type for each in (*module.parameters(), *module.buffers())}
            events.append((name, device, module.dtype))
            yield module

    for module in (decode, token2wav, reference):
        monkeypatch.setattr(module, "load_reference", load)
    monkeypatch.setitem(BACKENDS, "cuda", GpuBackend)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA H100")
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("emptied"))
    monkeypatch.setattr(token2wav, "has_bfloat16", lambda: False)
    return events


def bench_on_gpu(compiled, *only, **options):
    plan = BenchPlan(only=only, against_transformers=True, speech_seconds=0.3, **options)
    with PretendGpu():
        return bench_model(lambda: Model(compiled, QUIET), plan, QUIET)


@pytest.mark.slow
def test_on_a_gpu_transformers_runs_there_with_the_same_noise(gpu, build, standin):
    compiled = build(standin, backend="cuda", dtype="bfloat16", speech_dtype="float32")
    report = bench_on_gpu(compiled, "speech", "decode", "reply")
    speech = [("dit", "cuda", torch.float32), ("vocoder", "cuda", torch.float32)]
    thinker, talker = ("thinker", "cuda", torch.bfloat16), ("talker", "cuda", torch.bfloat16)
    ours = ["emptied"] * 2  # before our model opens, and after it closes
    assert gpu[:12] == [*ours, *speech, *ours, thinker, *ours, talker, *ours]
    assert gpu[12:] == [thinker, talker, *speech]
    assert report.rows[0].snr_db > 60
    assert [(row.work, row.ratio_target) for row in report.rows if row.ratio_target] == [("Spoken reply", 8)]
    assert report.as_json()["machine"]["gpu"] == "NVIDIA H100"


def test_a_gpu_report_names_the_gpu_and_has_nothing_that_is_for_a_cpu(gpu, build, standin):
    compiled = build(standin, backend="cuda", speech_dtype="bfloat16")
    text = str(bench_on_gpu(compiled, "speech", "vocoder", evaluations=1))
    assert text.startswith("NVIDIA H100, beside ")
    assert "the vocoder runs on the GPU" in text
    assert not any(words in text for words in ["This CPU", "CPU's", "Two vocoders"])


def test_a_component_that_is_placed_on_the_cpu_has_its_baseline_there(gpu, build, standin):
    report = bench_on_gpu(build(standin, backend="cuda", place={"talker": "cpu"}), "decode")
    assert [event[:2] for event in gpu if event != "emptied"] == [("thinker", "cuda"), ("talker", "cpu")]
    assert "Of the CPU's limit" in str(report)


@pytest.mark.parametrize(
    ("backend", "against", "extra"),
    [("cpu", True, {"vocoder"}), ("cuda", False, {"buckets"}), ("cuda", True, {"buckets", "reply"})],
)
def test_the_usual_sections_follow_the_device(gpu, model, backend, against, extra):
    sections = BenchPlan(against_transformers=against).sections(replace(model.settings, backend=backend))
    assert sections == {"request", "turn", "speech", "decode", "batch", "host", *extra}


def test_the_clock_is_read_only_once_the_gpu_is_idle(monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: events.append("wait"))
    monkeypatch.setattr(machine, "time", SimpleNamespace(perf_counter=lambda: events.append("read") or 0))
    machine.timed(lambda: events.append("work"))
    assert events == ["wait", "read", "work", "wait", "read"]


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
