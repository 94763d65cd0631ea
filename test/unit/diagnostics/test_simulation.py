"""The projection's recordings, and the engine's dispatcher on a simulated clock."""

import json
import queue
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from qwen25_omni_neuron.backends.lowering.hlo import Array
from qwen25_omni_neuron.compilation.recipes import graph_spec
from qwen25_omni_neuron.components.settings import make_settings
from qwen25_omni_neuron.diagnostics.lower.projection import recording as recording_module
from qwen25_omni_neuron.diagnostics.lower.projection import report, throughput, voices
from qwen25_omni_neuron.diagnostics.lower.projection.blank_model import SPEAKING, BlankModel
from qwen25_omni_neuron.diagnostics.lower.projection.costs import Range, Workload
from qwen25_omni_neuron.diagnostics.lower.projection.graphs import GraphSummary
from qwen25_omni_neuron.diagnostics.lower.projection.overheads import CallTime
from qwen25_omni_neuron.diagnostics.lower.projection.recording import (
    ReplyTrace,
    record,
    record_text,
    record_turn,
)
from qwen25_omni_neuron.diagnostics.lower.projection.simulation import Machine, SimulatedPlayback, Simulation
from qwen25_omni_neuron.diagnostics.player import gaps_between
from qwen25_omni_neuron.engine import pipelines
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.outputs import AudioChunk, Reply
from qwen25_omni_neuron.engine.pacing.forecast import HORIZON_SECONDS
from qwen25_omni_neuron.engine.pacing.pacer import Pacer
from qwen25_omni_neuron.engine.request import Request
from support.builds import user
from support.media import sound
from support.spying import graph_calls

pytestmark = pytest.mark.paced


def blank_graphs(config, settings):
    """Outputs of the right shapes, without lowering anything."""

    def shapes(name, bucket, inputs):
        if name == "audio":
            chunks, frames, _ = inputs[0].shape
            return [("f32", (chunks, frames // 4, config.of("thinker").hidden_size))]
        if name == "vision":
            return [("f32", (inputs[0].shape[0] // 4, config.of("thinker").hidden_size))]
        if name == "dit":
            return [("f32", inputs[0].shape)]
        (batch, tokens, *_), own = inputs[0].shape, config.of(name)
        last = (
            ("s32", (batch, 4)) if bucket.startswith("steps") else ("f32", (batch * tokens, own.hidden_size))
        )
        return [("f32", (batch, own.vocab_size)), last]

    return {
        (name, bucket): GraphSummary(
            Workload(1e9, 24), tuple(Array(*each) for each in shapes(name, bucket, inputs))
        )
        for name in (*SPEAKING, "audio", "vision")
        for bucket, inputs in graph_spec(name, config, settings).buckets.items()
    }


def seconds_like_a_chip(name, bucket):
    size, last = (int(number) for number in (2 * re.findall(r"\d+", bucket))[:2])
    if name in ("audio", "vision"):
        return {"audio": 5e-3, "vision": 10e-6}[name] * size
    if name == "dit":
        return (last if "evaluations" in bucket else 1) * (1.5e-3 + 0.15e-3 * size)
    step = {"thinker": 10e-3, "talker": 4e-3}[name]
    return (
        step
        * {"prefill": 2, "scores": 2, "decode": 1, "steps": 3}[bucket.partition("_")[0]]
        * (1 + 0.02 * min(size, 16))
    )


def timed(machine, seconds, change=0, engine=0):
    """The machine with `seconds(component, bucket)` for each call."""
    calls = {name: CallTime(seconds(*name), 0, 0, 0, 0, change, engine) for name in machine.calls}
    return replace(machine, calls=calls)


@pytest.fixture(scope="module")
def config(omni):
    return omni.engine.model.config


@pytest.fixture(scope="module")
def settings(config):
    return make_settings(config, backend="neuron", max_num_seqs=16, dtype="float32")


@pytest.fixture(scope="module")
def graphs(config, settings):
    return blank_graphs(config, settings)


@pytest.fixture(scope="module")
def model(graphs, config, settings):
    return BlankModel(graphs, config, settings)


@pytest.fixture(scope="module")
def live(model):
    return record(model, "live", 30)


@pytest.fixture(scope="module")
def machine(graphs, settings):
    return timed(Machine(settings, graphs, 11, 0.35), seconds_like_a_chip)


@pytest.fixture
def unheld(monkeypatch):
    monkeypatch.setattr(Pacer, "hold", lambda *_: 0)


@pytest.fixture(autouse=True)
def small_crowd(monkeypatch):
    monkeypatch.setattr(voices, "CROWD", 24)


@pytest.mark.parametrize("quality", ["fast", "live"])
def test_a_recording_has_the_calls_and_chunks_of_the_real_engine(omni, config, monkeypatch, quality):
    messages, settings = user("Hi"), omni.engine.model.settings
    options = {"voice": "Ethan", "max_new_tokens": 15, "max_speech_tokens": 101, "speech_quality": quality}
    options["cache_salt"] = quality  # so that no earlier request has left this prompt
    monkeypatch.setattr(recording_module, "PROMPT_TOKENS", omni.count(messages, **options).prompt_tokens)
    monkeypatch.setattr(recording_module, "SPEECH_SECONDS", 2)
    with graph_calls(omni, *SPEAKING) as calls:
        chunks = [
            len(each.audio) for each in omni.stream(messages, seed=1, **options) if type(each) is AudioChunk
        ]
    stages = record(BlankModel(blank_graphs(config, settings), config, settings), quality, 14).stages
    for name in SPEAKING:
        real = [bucket for component, bucket in calls if component == name and "prefill" not in bucket]
        assert [bucket for bucket in stages[name].buckets if "prefill" not in bucket] == real
    recorded = [len(each) for each in stages["vocoder"].actions if torch.is_tensor(each)]
    assert recorded == pytest.approx(chunks, abs=239)  # its vocoder lags by whole frames


def test_a_turn_encodes_and_prefills_what_the_real_engine_does(omni, config, monkeypatch):
    options = Options(voice="Ethan", max_new_tokens=2, max_speech_tokens=2, speech_quality="live")
    model, clip = omni.engine.model, sound(3)
    clip[:800] *= 2  # so that its end does not change the floor of its features

    def prompt_with(samples):
        return omni._prompt(
            [*user("Hi"), {"role": "assistant", "content": ""}, *user({"audio": samples})], options
        )

    def run(pipeline, samples, *arguments):
        events = queue.SimpleQueue()
        pipeline(
            request := Request(events.put, session="call"), model, prompt_with(samples), options, *arguments
        )
        omni.engine.submit(request)
        while not isinstance(events.get(timeout=120), Reply | None):
            pass

    omni.generate(user({"audio": sound(1)}), voice="Ethan", max_new_tokens=2, max_speech_tokens=2)  # it loads
    run(pipelines.prefill, clip[:35_200])
    with graph_calls(omni, "audio", "thinker", "talker") as calls:
        run(pipelines.chat, clip, True)
    prompt = prompt_with(clip)
    before = int(prompt.spans[0].rows[0])
    monkeypatch.setattr(recording_module, "PROMPT_TOKENS", before - 1)
    monkeypatch.setattr(recording_module, "TEMPLATE_TOKENS", len(prompt) - before - 75)
    monkeypatch.setattr(recording_module, "SPEECH_SECONDS", 1)
    stages = record_turn(BlankModel(blank_graphs(config, model.settings), config, model.settings), 1).stages
    for stage, name in (("encoders", "audio"), ("thinker", "thinker"), ("talker", "talker")):
        real = [bucket for component, bucket in calls if component == name and "decode" not in bucket]
        assert [bucket for bucket in stages[stage].buckets if "decode" not in bucket] == real


def test_a_turn_with_the_camera_on_leaves_one_pair_and_one_chunk_for_its_reply(model):
    stages = record_turn(model, 30, with_camera=True).stages
    assert [call.runner.component for call in stages["encoders"].calls] == ["vision", "audio"]
    rows = sum(len(call.item) for call in stages["thinker"].calls if len(call.item) > 1)
    assert rows == 140 + 50 + recording_module.TEMPLATE_TOKENS


def test_a_reply_that_is_ready_early_waits_for_the_end_of_the_turn(model, machine):
    quick, slow = timed(machine, lambda *_: 1e-3), timed(machine, lambda *_: 0.1)
    turn = report.project_turn(record_turn(model, 30), [quick, slow], Range(0, 0))
    ready = turn.ready_seconds
    assert ready.stages["encoders"] == pytest.approx((1e-3, 0.1))
    assert 0.096 < ready.total.best < 0.256 and ready.total.worst > 0.512
    assert turn.voice_to_voice_seconds == (0.512, ready.total.worst)
    assert turn.semantic_vad_seconds == (0.256, ready.total.worst)


def test_the_first_audio_awaits_twelve_codes_three_dit_calls_and_a_preview(live, machine, unheld):
    slow = timed(machine, lambda name, _: {"thinker": 10, "talker": 1}.get(name, 0.1))
    slow = replace(slow, host_cores=2, vocoder_core_seconds=1, vocoder_serial_share=0.5)
    (playback,) = Simulation(slow).play([(7, live)])
    prefills = sum("prefill" in bucket for bucket in live.stages["thinker"].buckets)
    vocoder = 0.24 * (0.5 + 0.5 / 2)
    # The decoders' next calls fill the queue, between the DiT's.
    expected = {"encoders": 0, "thinker": 10 * (prefills + 15), "talker": 13, "dit": 0.3, "vocoder": vocoder}
    assert {name: playback.before_audio[name] for name in expected} == pytest.approx(expected)


def test_a_whole_reply_takes_the_sum_of_its_calls(model, machine):
    whole = record(model, "high", 30, streamed=False)
    (playback,) = Simulation(machine).play([(0, whole)])
    device = sum(
        seconds_like_a_chip(name, bucket) for name in SPEAKING for bucket in whole.stages[name].buckets
    )
    assert playback.end == pytest.approx(device + 9 * 0.35 / 11)


def test_a_lone_text_waits_for_the_engine_after_each_call_and_for_a_fence_at_each_change(model, machine):
    slow = replace(timed(machine, lambda *_: 1, change=0.1, engine=0.01), row_seconds=0.001)
    (playback,) = Simulation(slow).play([(0, record_text(model, 100, 5))])
    assert playback.seconds == pytest.approx(5 * 1.011 + 2 * 0.1)  # a prefill, and then four steps


def test_the_engines_time_hides_behind_another_call(live, machine, unheld):
    def first_audio(engine):
        return Simulation(timed(machine, lambda *_: 1, engine=engine)).play([(0, live)])[0].first_audio

    assert 0 < first_audio(0.1) - first_audio(0) < 0.1 * first_audio(0) / 2


def test_a_buyers_figures_follow_from_the_calls(model, machine):
    seconds = {"prefill": 0.1, "decode": 0.01, "patches": 0.2, "chunks": 0.05}
    even = timed(machine, lambda _, bucket: seconds.get(bucket.partition("_")[0], 1))
    one_slot = replace(even, settings=replace(even.settings, max_num_seqs=1))
    figures = throughput.project_throughput(model, [even, one_slot])
    assert figures.tokens_a_second_alone == pytest.approx((100, 100))
    assert figures.first_token_seconds == {1000: pytest.approx((0.2, 0.2)), 8000: pytest.approx((1.6, 1.6))}
    assert figures.tokens_a_second_at_full_load.worst == pytest.approx(200 / (0.1 + 1.99))
    assert figures.tokens_a_second_at_full_load.best > 5 * figures.tokens_a_second_at_full_load.worst
    # 1,236 tokens are four chunks, and 790 are two.
    assert figures.pictures_an_hour.worst == pytest.approx(3600 / (0.2 + 0.4 + 0.99))
    assert figures.hours_of_sound_an_hour.worst == pytest.approx(30 / (0.05 + 0.2 + 0.99))


def test_a_build_for_text_alone_gets_the_figures_that_fit_its_context(graphs, config):
    settings = make_settings(config, backend="neuron", max_model_len=2048, components=["thinker"])
    thinker = {name: graph for name, graph in blank_graphs(config, settings).items() if name[0] == "thinker"}
    shown = str(report.project(thinker, config, settings))
    assert "after 1,000 tokens" in shown and "No projection of speech" in shown
    assert "8,000" not in shown and "pictures" not in shown and "transcribed" not in shown


@pytest.mark.parametrize(("arrivals", "silence"), [((1, 2, 2.5), 0), ((1, 2.5, 3.75), 0.75)])
def test_a_late_chunk_is_silence(arrivals, silence):
    assert SimulatedPlayback(0, chunks=[(arrival, 1) for arrival in arrivals]).silence == silence


@pytest.mark.parametrize(
    ("changes", "bound_by"), [({}, "chip"), ({"host_cores": 4, "vocoder_core_seconds": 1}, "host")]
)
def test_under_overload_no_voice_runs_dry_and_batches_pay(live, machine, changes, bound_by):
    machine = replace(machine, **changes)
    (alone,) = Simulation(machine).play([(0, live)])
    load = voices.full_load(machine, live)
    assert load.silence == alone.silence == 0
    assert load.voices > (2 * 9 / alone.end if bound_by == "chip" else 3)
    assert voices.bottleneck(machine, live, load) == bound_by


def test_voices_run_dry_if_new_ones_do_not_wait(live, machine, unheld):
    assert voices.full_load(machine, live).silence > 1


@pytest.mark.parametrize("slowdown", [1, 1.7])
@pytest.mark.parametrize(("quality", "tokens"), [("live", 30), ("live", 100), ("high", 30), ("fast", 100)])
def test_a_lone_voice_has_no_gap_and_waits_little_longer_than_it_must(
    model, machine, quality, tokens, slowdown
):
    machine = timed(machine, lambda *name: slowdown * seconds_like_a_chip(*name), engine=1e-3)
    recording, simulation = record(model, quality, tokens), Simulation(machine)
    first, second = (simulation.play([(0, recording)])[0] for _ in range(2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pacer, "hold", lambda *_: 0)
        (eager,) = Simulation(machine).play([(0, recording)])
    assert first.silence == second.silence == 0
    # Until the text ends, it cannot know that it will.
    text_ends = eager.busy["thinker"] + 1.1 * tokens * slowdown * seconds_like_a_chip("talker", "decode_1x1")
    assert second.first_audio <= 1.3 * max(eager.first_audio + eager.silence, text_ends)


def test_a_machine_slower_than_real_time_pauses_seldom_and_for_long(model, machine, monkeypatch):
    monkeypatch.setattr(recording_module, "SPEECH_SECONDS", 60)
    slow = timed(machine, lambda *name: 20 * seconds_like_a_chip(*name))
    (playback,) = Simulation(slow).play([(0, record(model, "live", 30))])
    pauses = [gap for gap in gaps_between(playback.chunks) if gap]
    assert 0 < len(pauses) <= 60 / HORIZON_SECONDS and min(pauses) > 5


def test_four_voices_start_soon_after_a_lone_one_would(live, machine):
    simulation = Simulation(machine)
    (alone,) = simulation.play([(0, live)])
    playbacks = simulation.play([(time, live) for time in voices.arrivals(4, rounds=3)])
    assert np.median([each.first_audio for each in playbacks]) < alone.first_audio + 0.3
    assert max(each.silence for each in playbacks) == 0


def test_long_speeches_do_not_run_dry_either(model, machine, monkeypatch):
    monkeypatch.setattr(recording_module, "SPEECH_SECONDS", 30)
    machine = replace(machine, host_cores=4, vocoder_core_seconds=1)
    long = record(model, "fast", 30)
    playbacks = Simulation(machine).play([(0.3 * each, long) for each in range(8)])
    assert max(each.silence for each in playbacks[1:]) == 0


def test_a_voice_that_ran_dry_goes_on_before_those_that_came_after_it(model, machine, monkeypatch):
    monkeypatch.setattr(recording_module, "SPEECH_SECONDS", 40)
    long = record(model, "live", 30)
    machine = replace(machine, host_cores=1, vocoder_core_seconds=0.7)
    simulation = Simulation(machine)
    playbacks = simulation.play([(each, long) for each in range(4)])
    assert [each.end for each in playbacks] == sorted(each.end for each in playbacks)
    assert all(gap > 1 for each in playbacks for gap in gaps_between(each.chunks) if gap > 0.05)


def test_one_slot_is_named_as_the_bottleneck(live, machine, monkeypatch):
    monkeypatch.setattr(voices, "CROWD", 8)
    machine = replace(machine, settings=replace(machine.settings, max_num_seqs=1))
    assert voices.bottleneck(machine, live, voices.full_load(machine, live)) == "slots"


def test_a_machine_slower_than_real_time_ends_each_voice_before_the_next(live, machine):
    slow = timed(machine, lambda *name: 10 * seconds_like_a_chip(*name))
    playbacks = Simulation(slow).play([(0, live)] * 3)
    assert [each.end for each in playbacks] == pytest.approx([n * playbacks[0].end for n in (1, 2, 3)])


def test_text_goes_on_under_overload(live, machine):
    stages = {name: live.stages[name] for name in ("encoders", "thinker")}
    arrivals = [*((0.2 * each, live) for each in range(20)), (4, ReplyTrace(stages, "", 30))]
    simulation, ended = Simulation(replace(machine, settings=replace(machine.settings, max_num_seqs=32))), []
    end = simulation.dispatcher._end
    simulation.dispatcher._end = lambda request: (
        ended.append((request.listener, simulation.now)),
        end(request),
    )
    simulation.play(arrivals)
    (text_ended,) = (time for listener, time in ended if listener is None)
    assert text_ended < 4 + 30 * 0.2 < simulation.now


def test_more_voices_start_promptly_on_a_faster_chip(live, machine, monkeypatch):
    monkeypatch.setattr(voices, "ROUNDS", 1)
    slow = timed(machine, lambda *name: 2 * seconds_like_a_chip(*name))
    assert 1 <= voices.prompt_voices(slow, live, most=12) < voices.prompt_voices(machine, live, most=12)


def test_the_report_calls_itself_a_projection(graphs, config, settings, monkeypatch):
    monkeypatch.setattr(voices, "CROWD", 1)
    monkeypatch.setattr(voices, "ROUNDS", 1)
    projection = report.project(graphs, config, settings)
    written = json.loads(json.dumps(projection.as_json()))
    assert str(projection).startswith("Projection, not a measurement")
    assert "voice to voice" in str(projection) and len(written["turn"]["voice_to_voice_seconds"]) == 2
    assert len(written["calls"]) == len(graphs) and written["assumptions"]["speech_seconds"] == 9
    assert [(each["reply_tokens"], each["streamed"], each["quality"]) for each in written["speech"]] == [
        (*kind, quality)
        for kind in ((30, True), (100, True), (30, False))
        for quality in ("high", "fast", "live")
    ]


@pytest.mark.parametrize(
    ("absent", "changes"), [("dit", {}), (None, {"tensor_parallel_size": 2}), (None, {"max_model_len": 200})]
)
def test_a_build_outside_the_method_gets_a_reason_and_no_figure(graphs, config, settings, absent, changes):
    graphs = {name: graph for name, graph in graphs.items() if name[0] != absent}
    shown = str(report.project(graphs, config, replace(settings, **changes)))
    assert ("It needs the Talker and the DiT" if absent else "It needs TP=4") in shown
