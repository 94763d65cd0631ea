"""Who gets a session, and its limits."""

import base64
import json
import logging

import httpx
import pytest

from support.realtime import realtime_call
from support.serving import (
    check_message_limit,
    dial,
    ending,
    next_event,
    open_sessions,
    refusal,
)
from support.spying import wait_until

KEY, ODD_KEY = "the-right-key", "clé / with, = ~~~???"


def encoded(key):
    return f"base64url-api-key.{base64.urlsafe_b64encode(key.encode()).decode().rstrip('=')}"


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
    monkeypatch.setattr(server.service.lifecycle, "state", state)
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
