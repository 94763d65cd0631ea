"""Holding a stream's sound back, in the real engine. test_simulation.py has the same on a set clock."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qwen25_omni_neuron import AudioChunk, Omni
from qwen25_omni_neuron.engine.pacing import forecast
from qwen25_omni_neuron.engine.pacing.listener import NETWORK_SECONDS, ChunkWork, Listener, SpeechProgress
from qwen25_omni_neuron.engine.pacing.pacer import Pacer
from qwen25_omni_neuron.engine.pacing.timings import Timings
from qwen25_omni_neuron.engine.stages import token2wav
from support.builds import user
from support.spying import wait_until

HELLO = user("Hello")
SPEECH = {"voice": "Ethan", "seed": 1, "max_new_tokens": 3, "max_speech_tokens": 61, "speech_quality": "fast"}


@pytest.fixture(scope="module")
def omni(compiled):
    with Omni.load(compiled, preload=True, progress=False) as loaded:
        yield loaded


def set_speed(monkeypatch, seconds):
    """Every unit of work seems to take this long."""
    monkeypatch.setattr(Timings, "nearest", lambda _self, _kind, size: (size, seconds))


def sends(monkeypatch):
    """The seconds of sound in each sending."""
    sent, receive = [], Listener.receive
    monkeypatch.setattr(
        Listener, "receive", lambda self, now: (sent.append(self.made - self.sent), receive(self, now))
    )
    return sent


def audio_of(events):
    return np.concatenate([each.audio for each in events if isinstance(each, AudioChunk)])


@pytest.mark.paced
def test_timings_follow_a_machine_that_slows_down_and_borrow_from_the_nearest_size():
    timings = Timings()
    assert timings.nearest("step", 4) == (4, 0)
    for seconds in [1] * 50 + [3] * 50:
        timings.note("step", 8, 2, seconds)
    timings.note("step", 1, 1, 1)
    assert [timings.nearest("step", size) for size in (2, 6)] == [(1, 1), (8, 1.5)]


def test_a_listener_plays_chunks_back_to_back_and_starts_again_once_dry():
    listener, ends = Listener(0, plan=None), []
    assert not listener.is_playing(0)
    for seconds, now in ((1, 5), (2, 5.5), (1, 8 + NETWORK_SECONDS / 2), (1, 20)):
        listener.made += seconds
        listener.receive(now)
        ends.append(listener.origin + listener.sent)
    assert ends == [6, 8, 9, 21] and not listener.is_playing(22)


@pytest.mark.paced
@pytest.mark.parametrize(("speed", "hold"), [(0.5, 0), (1, 0), (2, 2.6)])
def test_speech_that_is_played_faster_is_held_longer(speed, hold):
    def plan(_):  # a second of sound each, which takes 0.7 s
        return (ChunkWork(50 * (at + 1), 1, 0, 100, at, at + 1) for at in itertools.count())

    progress = SpeechProgress(text_ended=True, codes=699, codes_ended=True, solved=1)
    pacer, listener = Pacer(), Listener(0, plan, progress, speed, made=1 / speed)
    pacer.forecast.timings.note(("vocoder", "host"), 1, 100, 0.7)
    # The last of the 13 pieces to come is made after 9.1 s, and is due after 13 / speed.
    assert pacer.hold(listener, [listener], 0, is_alone=True) == pytest.approx(hold)


@pytest.mark.parametrize(("quality", "tokens"), [("fast", 3), ("high", 3), ("live", 3), ("live", 31)])
def test_the_plan_has_the_chunks_that_the_stages_make(omni, quality, tokens):
    options = SPEECH | {"speech_quality": quality, "max_new_tokens": tokens, "max_speech_tokens": 97}
    chunks = [len(each.audio) / 24000 for each in omni.stream(HELLO, **options) if type(each) is AudioChunk]
    runner = omni.engine.model.runner
    plan = token2wav.plan_chunks(runner("dit"), runner("vocoder"), quality, tokens - 1)
    planned = [each.end for each in itertools.takewhile(lambda each: each.codes <= 96, plan)]
    assert len(planned) >= 3 and np.cumsum(chunks)[: len(planned)] == pytest.approx(planned, abs=0.01)


@pytest.mark.paced
def test_the_engine_times_each_kind_of_work_that_it_forecasts(compiled):
    with Omni.load(compiled, progress=False) as fresh:
        list(fresh.stream(HELLO, **SPEECH))
        timings = fresh.engine._dispatcher.pacer.forecast.timings
    for kind in (("thinker", "step"), ("talker", "step"), ("dit", "tile"), ("vocoder", "host")):
        assert timings.nearest(kind, 1)[1] > 0


def test_a_slow_machine_sends_long_stretches_of_the_same_sound(omni, monkeypatch):
    options = SPEECH | {"max_speech_tokens": 151}
    quick = sends(monkeypatch)
    alone = audio_of(omni.stream(HELLO, **options))
    assert quick[0] == pytest.approx(0.24)
    set_speed(monkeypatch, 1)
    monkeypatch.setattr(forecast, "HORIZON_SECONDS", 1)
    monkeypatch.setattr(token2wav, "MAX_UNREAD_SECONDS", 0.9)  # what is held back is not unread
    slow = sends(monkeypatch)
    assert np.array_equal(audio_of(omni.stream(HELLO, **options)), alone)
    assert slow[0] >= 1


def test_a_slow_machine_speaks_one_stream_at_a_time_and_lets_the_rest_pass(omni, monkeypatch):
    set_speed(monkeypatch, 1)
    vocoder, released = omni.engine.model.runner("vocoder"), threading.Event()
    run = vocoder.run
    monkeypatch.setattr(vocoder, "run", lambda items: (released.wait(60), run(items))[1])
    streams = [omni.stream(HELLO, **SPEECH) for _ in range(3)]
    with ThreadPoolExecutor() as clients:
        whole = clients.submit(omni.generate, HELLO, **SPEECH)
        assert len(omni.generate(HELLO, max_new_tokens=5).token_ids) == 5
        wait_until(lambda: (omni.engine.health().running, omni.engine.health().waiting) == (2, 2))
        released.set()
        assert len(whole.result().codes) == 60
    assert [len(audio_of(each)) for each in reversed(streams)] == [60 * 480] * 3


@pytest.mark.parametrize("seconds", [1, 0.005, 0], ids=["slow", "near real time", "fast"])
def test_readers_that_stall_hold_up_no_other_voice(omni, monkeypatch, seconds):
    set_speed(monkeypatch, seconds)
    monkeypatch.setattr(forecast, "HORIZON_SECONDS", 0.3)
    monkeypatch.setattr(token2wav, "MAX_UNREAD_SECONDS", 0.1)
    streams = [omni.stream(HELLO, **SPEECH) for _ in range(3)]
    with ThreadPoolExecutor() as reader:
        lengths = reader.submit(lambda: [len(audio_of(each)) for each in reversed(streams)])
        try:
            assert lengths.result(timeout=120) == [60 * 480] * 3
        finally:
            for stream in streams:
                stream.close()
