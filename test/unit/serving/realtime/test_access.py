"""Who gets a session, its limits, and how it ends."""

import base64
import json
import logging
import threading
from contextlib import contextmanager

import httpx
import pytest

from qwen25_omni_neuron.serving.http.errors import HttpError
from support.realtime import b64, of_type, realtime_call, silence, spoken
from support.serving import (
    check_message_limit,
    dial,
    drop,
    ending,
    next_event,
    open_sessions,
    refusal,
    socket_of,
)
from support.spying import graph_calls, is_idle, wait_until

KEY, ODD_KEY = "the-right-key", "clé / with, = ~~~???"


@pytest.fixture
def configure(server, monkeypatch):
    """Changes the shared server's settings for one test. The guard holds the same object."""
    config = server.service.config
    yield lambda **settings: [monkeypatch.setitem(vars(config), *each) for each in settings.items()]
    wait_until(lambda: not open_sessions(server.service))


def encoded(key):
    return f"base64url-api-key.{base64.urlsafe_b64encode(key.encode()).decode().rstrip('=')}"


@contextmanager
def held_reply(server, call):
    """Starts a reply that cannot end before the block does."""
    reached, released = threading.Event(), threading.Event()
    with graph_calls(
        server.service.omni, "thinker", before=lambda *_: (reached.set(), released.wait())
    ) as calls:
        try:
            call.write("Hello")
            call.send("response.create", response={"output_modalities": ["text"]})
            wait_until(reached.is_set)
            yield calls
        finally:
            released.set()
            wait_until(lambda: is_idle(server.service.omni))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"query": f"?api_key={KEY}"},
        {"additional_headers": {"Authorization": "Bearer wrong"}},
        {"subprotocols": ["realtime", KEY]},
        {"subprotocols": ["realtime", f"openai-insecure-api-key.{KEY}x"]},
        {"subprotocols": ["realtime", encoded("wrong")]},
        {"subprotocols": ["realtime", encoded("wrong"), encoded(KEY)]},
    ],
)
def test_a_wrong_key_refuses_the_handshake(server, configure, options):
    configure(api_key=KEY)
    assert refusal(server, **options) == (401, "invalid_api_key")


@pytest.mark.parametrize(
    ("key", "offered"), [(KEY, f"openai-insecure-api-key.{KEY}"), (ODD_KEY, encoded(ODD_KEY))]
)
def test_a_browsers_key_is_neither_echoed_nor_logged(server, configure, caplog, key, offered):
    configure(api_key=key)
    caplog.set_level(logging.INFO)
    for subprotocols, chosen in (([offered, "realtime"], "realtime"), ([offered], None)):
        with dial(server, subprotocols=subprotocols, origin="https://other.example") as connection:
            assert next_event(connection)["type"] == "session.created"
            assert connection.subprotocol == chosen
    assert "/v1/realtime" in caplog.text and offered.partition(".")[2] not in caplog.text


def test_the_official_client_gives_its_key(server, configure):
    configure(api_key=KEY)
    with realtime_call(server, KEY) as call:
        assert call.write("Hello")["role"] == "user"


def test_without_a_key_only_its_own_page_gets_in(server):
    for origin in ("https://other.example", "null", "http://127.0.0.1:1"):
        assert refusal(server, origin=origin) == (403, "cross_site_request")
    with dial(server, origin=server.url) as connection:
        assert next_event(connection)["type"] == "session.created"


def test_another_model_is_refused(server):
    with dial(server, "?model=other") as connection:
        assert ending(connection) == ("model_not_found", 1008)


@pytest.mark.parametrize("state", ["loading", "stopping", "failed"])
def test_a_server_that_is_not_ready_says_why(server, monkeypatch, state):
    monkeypatch.setattr(server.service, "state", state)
    with dial(server) as connection:
        assert ending(connection) == (f"server_{state}", 1013)


def test_sessions_are_counted_and_limited(server, configure):
    wait_until(lambda: not open_sessions(server.service))
    configure(max_sessions=2)
    with realtime_call(server):
        with realtime_call(server), dial(server) as third:
            assert ending(third) == ("too_many_sessions", 1013)
            assert "qwen25_omni_sessions 2.0" in httpx.get(f"{server.url}/metrics").text
        wait_until(lambda: open_sessions(server.service) == 1)
        with dial(server) as connection:
            assert next_event(connection)["type"] == "session.created"


def test_a_binary_or_large_event_gets_an_error_and_the_session_lives(server, configure):
    configure(max_body_mib=1)
    with dial(server) as connection:
        next_event(connection)
        for message, code in (
            (b"{}", "invalid_event"),
            (" " * (2**20 + 1), "event_too_large"),
            (f"[{'0,' * 500_000}0]", "limit_exceeded"),
        ):
            connection.send(message)
            assert next_event(connection)["error"]["code"] == code
        connection.send(json.dumps({"type": "input_audio_buffer.clear"}).ljust(2**20))
        assert next_event(connection)["type"] == "input_audio_buffer.cleared"


def test_a_message_may_have_16_mib(server):
    check_message_limit(server)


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


def test_stopping_ends_an_idle_session_at_once_and_another_after_its_reply(server, monkeypatch):
    with realtime_call(server) as busy, realtime_call(server) as idle:
        with held_reply(server, busy):
            monkeypatch.setattr(server.service, "state", "stopping")
            assert ending(socket_of(idle)) == ("server_stopping", 1013)
        assert busy.until("response.done")[-1]["response"]["status"] == "incomplete"
        assert ending(socket_of(busy)) == ("server_stopping", 1013)


def test_an_abort_ends_even_a_session_whose_engine_hangs(server, monkeypatch):
    monkeypatch.setattr(server.service, "_aborted", None)  # so the shared server outlives the abort
    with realtime_call(server) as call, held_reply(server, call):
        server.loop.call_soon_threadsafe(server.service.abort, HttpError(503, "engine_failed", "It hangs."))
        assert ending(socket_of(call)) == ("engine_failed", 1013)


def test_a_dropped_connection_frees_its_slot_and_stops_the_work(server):
    with realtime_call(server, max_output_tokens=500) as call, held_reply(server, call) as calls:
        assert server.service.demand == 1
        drop(socket_of(call))
        wait_until(lambda: server.service.demand == 0 and not open_sessions(server.service))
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
