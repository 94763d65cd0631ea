"""New voices wait for playing ones, in the real engine. test_simulation.py has the same on a set clock."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qwen25_omni_neuron import AudioChunk, Omni
from qwen25_omni_neuron.engine.admission import Capacity, may_play, may_work
from qwen25_omni_neuron.engine.scheduler import Listener
from qwen25_omni_neuron.engine.stages import token2wav
from support.builds import user
from support.spying import graph_calls, wait_until

HELLO = user("Hello")
SPEECH = {"voice": "Ethan", "seed": 1, "max_new_tokens": 3, "max_speech_tokens": 61, "speech_quality": "fast"}


@pytest.fixture(scope="module")
def omni(compiled):
    with Omni.load(compiled, preload=True, progress=False) as loaded:
        yield loaded


def set_capacity(monkeypatch, voices):
    monkeypatch.setattr(Capacity, "voices", voices)


def audio_of(events):
    return np.concatenate([each.audio for each in events if isinstance(each, AudioChunk)])


def test_the_capacity_is_that_of_the_busier_side_and_ignores_idle_time():
    capacity = Capacity()
    assert capacity.voices == 0
    for now, busy in ((0, [True, True]), (0.01, [False, True]), (0.02, [False, False]), (500, [True, False])):
        capacity.note_work(now, busy)
    capacity.note_sound(0.1)
    assert capacity.voices == pytest.approx(5, rel=0.01)


def test_the_capacity_follows_a_machine_that_slows_down():
    capacity = Capacity()
    for second in range(200):
        capacity.note_work(second, [True, False])
        capacity.note_sound(8 if second < 100 else 2)
    assert capacity.voices == pytest.approx(2, rel=0.01)


def test_a_lone_voice_never_waits_and_others_need_room_and_sound():
    hurried, safe = Listener(0, deadline=1), Listener(0, deadline=9)
    assert may_work([], capacity=0) and may_play(0.1, [], capacity=0, now=0)
    assert not may_work([safe], capacity=0.9) and may_work([safe], capacity=1)
    assert not may_play(9, [safe], capacity=1.9, now=0) and may_play(0.1, [safe], capacity=2, now=0)
    assert not may_play(0.1, [hurried], capacity=2, now=0) and may_play(1, [hurried], capacity=2, now=0)
    assert may_play(2, [safe] * 3, capacity=4, now=0) and not may_play(2, [hurried] * 3, capacity=5.9, now=0)


def test_the_engine_measures_streams_and_nothing_else(compiled):
    with Omni.load(compiled, progress=False) as fresh:
        fresh.generate(HELLO, **{**SPEECH, "max_speech_tokens": 5})
        assert fresh.engine._dispatcher.capacity.voices == 0
        list(fresh.stream(HELLO, **{**SPEECH, "max_speech_tokens": 5}))
        assert fresh.engine._dispatcher.capacity.voices > 0


def test_a_machine_slower_than_real_time_speaks_one_stream_at_a_time_and_lets_the_rest_pass(
    omni, monkeypatch
):
    set_capacity(monkeypatch, 0.5)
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


def test_voices_that_start_together_gather_sound_first_and_sound_the_same(omni, monkeypatch):
    set_capacity(monkeypatch, 10)
    alone, submitted, first_sounds = audio_of(omni.stream(HELLO, **SPEECH)), threading.Event(), []
    receive = Listener.receive

    def spy(listener, seconds, now):
        first_sounds.extend([] if listener.is_playing else [seconds])
        receive(listener, seconds, now)

    monkeypatch.setattr(Listener, "receive", spy)
    with graph_calls(omni, "thinker", before=lambda *_: submitted.wait(60)):
        streams = [omni.stream(HELLO, **SPEECH) for _ in range(2)]
        submitted.set()
        for stream in streams:
            np.testing.assert_allclose(audio_of(stream), alone, atol=1e-5)
    assert first_sounds[0] >= 0.5


@pytest.mark.parametrize("capacity", [0.5, 1.5, 10], ids=["one works", "one plays", "all play"])
def test_readers_that_stall_hold_up_no_other_voice(omni, monkeypatch, capacity):
    set_capacity(monkeypatch, capacity)
    monkeypatch.setattr(token2wav, "MAX_UNREAD_SECONDS", 0.1)
    streams = [omni.stream(HELLO, **SPEECH) for _ in range(3)]
    with ThreadPoolExecutor() as reader:
        lengths = reader.submit(lambda: [len(audio_of(each)) for each in reversed(streams)])
        try:
            assert lengths.result(timeout=120) == [60 * 480] * 3
        finally:
            for stream in streams:
                stream.close()
