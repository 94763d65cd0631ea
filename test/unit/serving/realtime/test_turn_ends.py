"""`semantic_vad`, with the real Smart Turn."""

import logging
import runpy
import shutil
import threading
from unittest.mock import patch

import numpy as np
import pytest

from qwen25_omni_neuron import InputError
from qwen25_omni_neuron.serving import smart_turn
from qwen25_omni_neuron.serving.config import TURN_MODEL
from qwen25_omni_neuron.serving.smart_turn import FILE, load_smart_turn
from support import hub_server
from support.hub import SMART_TURN, require_smart_turn
from support.realtime import RATE, STARTED, STOPPED, of_type, realtime_call, silence, sound_of, spoken, times
from support.spying import wait_until

FINISHED, UNFINISHED = "And what about tomorrow?", "I would like to book a table for, um,"


@pytest.fixture(autouse=True)
def has_the_model():
    require_smart_turn()


def semantic(**settings):
    return {"input": {"turn_detection": {"type": "semantic_vad", "create_response": False, **settings}}}


def wait_after(call, sound):
    """The silence after which the turn ends, as the detector counts it."""
    call.play(padded := np.pad(sound, (0, -len(sound) % (32 * 24))))
    windows = 0
    while not (stopped := of_type(call.sync(), STOPPED)):
        call.play(silence(0.032))
        windows += 1
    return len(padded) // 24 + 32 * windows - (stopped[0]["audio_end_ms"] - 96)


def test_a_finished_sentence_ends_soon_and_an_unfinished_one_gets_its_rest(server):
    with realtime_call(server, audio=semantic()) as call:
        assert "warnings" not in call.log[-1]
        assert wait_after(call, spoken(FINISHED)) == 256
        call.play(silence(0.5), spoken(UNFINISHED), silence(3), spoken(FINISHED), silence(4.2))
        assert len(times(call.sync())) == 1


@pytest.mark.parametrize(
    "eagerness, chance, wait",
    [("high", 0, 2016), (None, 0, 4000), ("low", 0, 8000), ("low", 0.5, 768), ("medium", 0.9, 256)],
)
def test_the_wait_grows_with_the_doubt(server, eagerness, chance, wait):
    with (
        patch.object(server.service.smart_turn, "_chance", return_value=chance) as judged,
        realtime_call(server, audio=semantic(eagerness=eagerness)) as call,
    ):
        assert wait_after(call, spoken(FINISHED)) == wait
    assert judged.call_count == 1


def test_the_early_reply_is_held_through_the_wait(server, seen):
    def seconds_of(messages):
        return messages[-1]["content"][0]["audio"].extent.tokens / 25

    with realtime_call(server, audio=semantic(create_response=True)) as call:
        call.play(spoken(UNFINISHED), silence(1))
        assert [event["type"] for event in call.sync()] == [STARTED]
        wait_until(lambda: seen and seconds_of(seen[-1]) > len(spoken(UNFINISHED)) / RATE - 0.2)
        started = len(seen)
        call.play(silence(3.2))
        assert sound_of(call.until("response.done"))
    assert len(seen) == started


def test_one_slow_verdict_delays_no_other_session(server):
    model, reached, released = server.service.smart_turn, threading.Event(), threading.Event()

    def first_is_slow(*_):
        if not reached.is_set():
            reached.set()
            released.wait(120)
        return 1.0

    with patch.object(model, "_chance", first_is_slow), realtime_call(server, audio=semantic()) as slow:
        slow.play(spoken(FINISHED), silence(0.5))
        wait_until(reached.is_set)
        with realtime_call(server, audio=semantic()) as other:
            other.play(spoken(FINISHED), silence(0.5))
            other.until(STOPPED)
        released.set()
        slow.until(STOPPED)


@pytest.mark.parametrize("seconds", [2, 11])
def test_the_model_gets_the_features_that_its_makers_give_it(server, seconds):
    theirs = runpy.run_path(str(SMART_TURN.parent / "_whisper_features.py"))[
        "compute_whisper_log_mel_features"
    ]
    samples = np.resize(spoken(UNFINISHED, 16000), seconds * 16000).astype(np.float32) / 2**15
    model = server.service.smart_turn
    with patch.object(model._model, "run", wraps=model._model.run) as run:
        model._chance(samples, 16000)
    expected = theirs(np.concatenate([np.zeros(128000, "f4"), samples])[-128000:], do_normalize=True)
    np.testing.assert_allclose(run.call_args.args[1]["input_features"][0], expected, atol=1e-3)


def test_a_silence_duration_is_ignored_with_a_warning(server):
    with realtime_call(server, audio=semantic(silence_duration_ms=900)) as call:
        assert "silence_duration_ms" in call.log[-1]["warnings"][0]


def test_without_the_model_the_client_is_told_and_silence_decides(server, monkeypatch):
    monkeypatch.setattr(server.service, "smart_turn", None)
    with realtime_call(server, audio=semantic(eagerness="low")) as call:
        assert "no Smart Turn model" in call.log[-1]["warnings"][0]
        assert wait_after(call, spoken(FINISHED)) == 1024


def test_the_model_comes_from_the_hub_and_then_from_its_cache(tmp_path, monkeypatch, caplog):
    (folder := tmp_path / "repository").mkdir()
    shutil.copy(SMART_TURN / FILE, folder)
    monkeypatch.setattr(hub_server, "REPO", TURN_MODEL)
    with hub_server.hub_server(folder, tmp_path / "cache") as hub:
        hub.gate_status = 403
        assert load_smart_turn(TURN_MODEL) is None
        (warning,) = (each.message for each in caplog.records if each.levelno == logging.WARNING)
        assert "semantic_vad goes by silence alone" in warning and "--turn-model" in warning
        hub.gate_status = 0
        model = load_smart_turn(TURN_MODEL)
        assert hub.fetched == {FILE}
        monkeypatch.setattr(hub_server.constants, "HF_HUB_OFFLINE", True)
        hub.gate_status = 403
        assert load_smart_turn(TURN_MODEL)
    assert model._chance(np.concatenate([spoken(FINISHED), silence(0.2)]).astype("f4") / 2**15, RATE) > 0.9


@pytest.mark.parametrize("content", [None, b"not a model"])
def test_a_folder_without_the_model_stops_the_start(tmp_path, content):
    if content:
        (tmp_path / FILE).write_bytes(content)
    with pytest.raises(InputError, match=f"Cannot load Smart Turn.*a folder that has {FILE}"):
        load_smart_turn(str(tmp_path))


def test_the_file_itself_will_do_and_a_missing_folder_is_named(tmp_path):
    assert load_smart_turn(str(SMART_TURN / FILE))
    with pytest.raises(InputError, match="nope, which is no folder here"):
        load_smart_turn(str(tmp_path / "nope"))


def test_none_asks_no_hub():
    with patch.object(smart_turn, "SmartTurn", side_effect=AssertionError):
        assert load_smart_turn("none") is None
