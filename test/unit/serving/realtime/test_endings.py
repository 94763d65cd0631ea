"""How a session ends."""

import json
import time
from contextlib import suppress

import pytest
from websockets.exceptions import ConnectionClosed

from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.realtime import lifetime
from support.realtime import (
    COMMITTED,
    PUSH_TO_TALK,
    STARTED,
    TEXT,
    TRANSCRIBED,
    b64,
    held_reply,
    of_type,
    realtime_call,
    silence,
    spoken,
)
from support.serving import dial, drop, ending, next_event, open_sessions, socket_of
from support.spying import wait_until

TRANSCRIBING = {"input": {"transcription": {}}}
TICK = 0.01


@pytest.fixture(autouse=True)
def prompt_endings(monkeypatch):
    for name in ("TICK_SECONDS", "PAUSE_SECONDS", "AWAY_SECONDS"):
        monkeypatch.setattr(lifetime, name, TICK)


@pytest.fixture
def close(server, monkeypatch):
    """Brings the session to where it ends at its next pause, with its client counted as present."""
    monkeypatch.setattr(lifetime, "AWAY_SECONDS", 600)

    def begin(code):
        config = server.service.config
        limit = config.drain_seconds if code == "server_stopping" else config.max_session_seconds
        monkeypatch.setattr(lifetime, "_is_closing", lambda _, allowed: allowed == limit)
        if code == "server_stopping":
            monkeypatch.setattr(server.service.lifecycle, "state", "stopping")
        time.sleep(20 * TICK)  # so that a session which would end too soon does

    return begin


def last_events(call):
    with suppress(ConnectionClosed):
        while True:
            call.receive()
    return call.log


def test_only_a_session_with_no_reply_under_way_is_idle(server, configure):
    with realtime_call(server) as busy, realtime_call(server) as idle:
        with held_reply(server, busy):
            configure(idle_seconds=0.01)
            assert ending(socket_of(idle)) == ("session_idle", 1000)
        assert busy.until("response.done")[-1]["response"]["status"] == "incomplete"
        assert ending(socket_of(busy)) == ("session_idle", 1000)


def test_a_client_that_goes_quiet_in_mid_word_is_idle(server, configure):
    with realtime_call(server) as call:
        call.play(spoken("Tell me about ducks."))
        assert of_type(call.sync(), "input_audio_buffer.speech_started")
        configure(idle_seconds=0.01)
        assert ending(socket_of(call)) == ("session_idle", 1000)


def test_stopping_ends_a_session_whose_client_is_away_and_another_after_its_reply(server, monkeypatch):
    with realtime_call(server) as busy, realtime_call(server) as idle:
        with held_reply(server, busy):
            monkeypatch.setattr(server.service.lifecycle, "state", "stopping")
            assert ending(socket_of(idle)) == ("server_stopping", 1013)
        assert busy.until("response.done")[-1]["response"]["status"] == "incomplete"
        assert ending(socket_of(busy)) == ("server_stopping", 1013)


def test_an_abort_ends_even_a_session_whose_engine_hangs(server, monkeypatch):
    monkeypatch.setattr(server.service.lifecycle, "_aborted", None)  # so the shared server outlives the abort
    with realtime_call(server) as call, held_reply(server, call):
        server.loop.call_soon_threadsafe(
            server.service.lifecycle.abort, HttpError(503, "engine_failed", "It hangs.")
        )
        assert ending(socket_of(call)) == ("engine_failed", 1013)


def test_a_dropped_connection_frees_its_slot_and_stops_the_work(server):
    with realtime_call(server, max_output_tokens=500) as call, held_reply(server, call) as calls:
        assert server.service.admission.demand == 1
        drop(socket_of(call))
        wait_until(lambda: server.service.admission.demand == 0 and not open_sessions(server.service))
    assert len(calls) == 1


def test_a_client_that_stops_reading_is_dropped(server, configure):
    with dial(server, max_queue=1, close_timeout=0) as connection:
        item = {"id": "clip", "role": "user", "content": [{"type": "input_audio", "audio": b64(silence(10))}]}
        connection.send(json.dumps({"type": "conversation.item.create", "item": item}))
        while (kind := next_event(connection)["type"]) != "conversation.item.done":
            assert kind != "error"
        configure(stall_seconds=0.2)
        retrieve = json.dumps({"type": "conversation.item.retrieve", "item_id": "clip"})
        for _ in range(100):  # 64 MB of answers, which is more than the kernel's buffers hold
            connection.send(retrieve)
        wait_until(lambda: not open_sessions(server.service))


@pytest.mark.parametrize(
    "detection", [None, {"type": "server_vad"}, {"type": "server_vad", "idle_timeout_ms": 1000}]
)
def test_a_silent_open_microphone_is_idle(server, configure, monkeypatch, detection):
    monkeypatch.setattr(lifetime, "AWAY_SECONDS", 600)
    with realtime_call(
        server,
        audio={"input": {"turn_detection": detection}},
        output_modalities=["text"],
        max_output_tokens=1,
    ) as call:
        configure(idle_seconds=1)
        for _ in range(1200):  # a minute of silence, unless the server closes first
            with suppress(TimeoutError):
                if call.receive(timeout=0.05)["type"] == "error":
                    break
            with suppress(ConnectionClosed):
                call.play(silence(0.2), piece=10**6)
    assert call.log[-1]["error"]["code"] == "session_idle"


@pytest.mark.parametrize("code", ["server_stopping", "session_expired"])
def test_a_call_ends_after_its_turn_and_its_transcript(server, close, code):
    with realtime_call(server, audio=TRANSCRIBING) as call:
        call.play(spoken("Tell me about"))
        call.until(STARTED)
        close(code)
        call.play(spoken("ducks."), silence(0.8))
        events = last_events(call)
    assert len(of_type(events, COMMITTED)) == len(of_type(events, TRANSCRIBED)) == 1
    assert of_type(events, "response.done")[0]["response"]["status"] == "incomplete"
    assert events[-1]["error"]["code"] == code


def test_speech_holds_a_call_whose_client_finds_the_turns(server, close):
    with realtime_call(server, audio=PUSH_TO_TALK) as call:
        call.play(spoken("Tell me about ducks."))
        call.sync()
        close("server_stopping")
        assert call.sync() == []
        call.play(silence(1.5))
        assert ending(socket_of(call)) == ("server_stopping", 1013)


def test_a_function_that_is_running_holds_a_call(server, close):
    tool = {
        "type": "function",
        "name": "f",
        "parameters": {"type": "object", "properties": {}},
        "strict": True,
    }
    with realtime_call(server, tools=[tool], parallel_tool_calls=False, **TEXT) as call:
        (asked,) = call.respond(tool_choice="required", max_output_tokens=80)[-1]["response"]["output"]
        close("server_stopping")
        call.add({"type": "function_call_output", "call_id": asked["call_id"], "output": "Done"})
        time.sleep(20 * TICK)  # and so does a result that has no reply yet
        assert call.respond(tool_choice="none")[-1]["response"]["status"] == "incomplete"
        assert ending(socket_of(call)) == ("server_stopping", 1013)


@pytest.mark.parametrize("detection", [{"type": "server_vad"}, None])
def test_speech_that_would_outlast_the_deadline_is_cut_and_transcribed(server, close, monkeypatch, detection):
    with realtime_call(server, audio={"input": {"transcription": {}, "turn_detection": detection}}) as call:
        call.play(spoken("Tell me about ducks."))
        call.sync()
        close("server_stopping")
        monkeypatch.setattr(lifetime, "_is_last_moment", lambda *_: True)
        *events, transcript, last = last_events(call)
    assert (transcript["type"], last["error"]["code"]) == (TRANSCRIBED, "server_stopping")
    assert transcript["transcript"] and not of_type(events, "response.created")


def test_an_abort_fails_the_transcript_of_the_turn_that_it_cuts(server, monkeypatch):
    monkeypatch.setattr(server.service.lifecycle, "_aborted", None)
    with realtime_call(server, audio=TRANSCRIBING) as call:
        call.play(spoken("Tell me about ducks."))
        (started,) = call.sync()
        server.loop.call_soon_threadsafe(
            server.service.lifecycle.abort, HttpError(503, "server_stopping", "Now.")
        )
        *_, transcript, _ = last_events(call)
    assert (transcript["item_id"], transcript["error"]["code"]) == (started["item_id"], "server_stopping")


def test_a_call_goes_on_through_most_of_the_drain(server, monkeypatch, configure):
    monkeypatch.setattr(lifetime, "AWAY_SECONDS", 600)
    configure(drain_seconds=600)
    with realtime_call(server, **TEXT) as call:
        monkeypatch.setattr(server.service.lifecycle, "state", "stopping")
        for _ in range(2):
            time.sleep(20 * TICK)
            assert call.respond()[-1]["response"]["status"] == "incomplete"
    assert [lifetime._is_closing(passed, 90) for passed in (59, 61)] == [False, True]
    assert [lifetime._is_closing(passed, 20) for passed in (13, 14)] == [False, True]


@pytest.mark.parametrize(
    ("limit", "code"), [("drain_seconds", "server_stopping"), ("max_session_seconds", "session_expired")]
)
def test_at_the_deadline_all_that_is_cut_short_is_told(server, configure, monkeypatch, limit, code):
    listening = {"input": {"turn_detection": None, "transcription": {}}}
    with realtime_call(server, audio=listening) as call, held_reply(server, call):
        assert call.log[0]["session"]["expires_at"] == pytest.approx(time.time() + 3600, abs=120)
        call.commit(spoken("Hello"))
        configure(**{limit: TICK})
        if code == "server_stopping":
            monkeypatch.setattr(server.service.lifecycle, "state", "stopping")
        *_, done, transcript, last = last_events(call)
    assert done["response"]["status_details"]["error"]["code"] == code
    assert transcript["type"].endswith("transcription.failed")
    assert transcript["error"]["code"] == last["error"]["code"] == code
