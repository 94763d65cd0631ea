"""Request ids, the log's lines and the metrics that count them."""

import io
import json
import logging
import re
import warnings
from contextlib import redirect_stderr
from unittest.mock import patch

import openai
import pytest
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron.diagnostics.player import gaps_between
from qwen25_omni_neuron.errors import EngineError
from qwen25_omni_neuron.progress import Progress, log
from qwen25_omni_neuron.serving.app import create_app
from qwen25_omni_neuron.serving.config import LOG_FORMATS, ServerConfig
from qwen25_omni_neuron.serving.http.logs import start_logging
from qwen25_omni_neuron.serving.http.records import Record
from qwen25_omni_neuron.serving.server import log_start
from qwen25_omni_neuron.serving.service import Service
from support.builds import user
from support.files import pcm_bytes
from support.media import sound
from support.realtime import PUSH_TO_TALK, realtime_call
from support.serving import MODEL, dial, ending, next_event, unread_request
from support.spying import graph_calls, held_engine, wait_until

CHAT = "/v1/chat/completions"
ASK = {"messages": user("Tell me about ducks."), "max_tokens": 4}
SPOKEN = ASK | {"voice": "Ethan", "max_speech_tokens": 30, "speech_quality": "fast", "seed": 0}


class Log(io.StringIO):
    """What a server in this process writes to standard error, as JSON."""

    text = property(io.StringIO.getvalue)

    def entries(self, **wanted):
        return [each for each in map(json.loads, self.text.splitlines()) if wanted.items() <= each.items()]

    def one(self, **wanted):
        """A request's line is written after its response has gone."""
        wait_until(lambda: self.entries(**wanted))
        (entry,) = self.entries(**wanted)
        return entry


@pytest.fixture
def logged(server):
    def start(**settings):
        with redirect_stderr(Log()) as written:
            start_logging(ServerConfig(compiled="", log_format="json", **settings))
        return written

    return start


def sample(server, name, **labels):
    return server.service.metrics.registry.get_sample_value(f"qwen25_omni_{name}", labels) or 0


def test_a_spoken_reply_has_one_line_with_its_tokens_and_times(client, logged):
    written, extra = logged(), {key: SPOKEN[key] for key in SPOKEN.keys() - ASK.keys()}
    stream = client.chat.completions.create(
        model=MODEL, **ASK, extra_body=extra, stream=True, stream_options={"include_usage": True}
    )
    usage = list(stream)[-1].usage
    entry = written.one(id=stream.response.headers["x-request-id"])
    assert (entry["level"], entry["route"], entry["status"]) == ("INFO", CHAT, 200)
    made = usage.completion_tokens_details
    assert [entry[f"{kind}_tokens"] for kind in ("prompt", "cached", "text", "speech")] == [
        usage.prompt_tokens,
        usage.prompt_tokens_details.cached_tokens,
        made.text_tokens,
        made.audio_tokens,
    ]
    times = [entry[f"{name}_seconds"] for name in ("wait", "first_token", "first_audio", "total")]
    assert times == sorted(times) and times[0] < times[-1]
    assert 0 <= entry["dry_seconds"] < entry["total_seconds"]
    assert "ducks" not in written.text and "error" not in entry


def test_a_transcript_has_its_tokens(http, logged):
    written = logged()
    response = http.post("/v1/audio/transcriptions", files={"file": ("ducks.wav", pcm_bytes(sound(0.3)))})
    entry = written.one(id=response.headers["x-request-id"])
    assert entry["text_tokens"] == response.json()["usage"]["output_tokens"] > 0
    assert "ducks" not in written.text


@pytest.mark.parametrize(
    ("method", "path", "options", "route", "status", "code"),
    [
        ("POST", CHAT, {"content": "ducks"}, CHAT, 400, "invalid_json"),
        ("POST", CHAT, {"headers": {"Origin": "http://ducks.example"}}, CHAT, 403, "cross_site_request"),
        ("GET", CHAT, {}, CHAT, 405, "method_not_allowed"),
        ("GET", "/v1/models/ducks", {}, "/v1/models/{name}", 404, "model_not_found"),
        ("GET", "/ducks%0Aforged?ducks", {}, "other", 404, "not_found"),
    ],
)
def test_a_refusal_is_logged_and_counted(server, http, logged, method, path, options, route, status, code):
    written, labels = logged(log_level="warning"), {"route": route, "status": str(status)}
    before = sample(server, "requests_total", **labels)
    response = http.request(method, path, **options)
    entry = written.one(id=response.headers["x-request-id"])
    assert response.json()["error"]["request_id"] == entry["id"]
    assert [entry[key] for key in ("level", "route", "status", "error")] == ["WARNING", route, status, code]
    assert sample(server, "requests_total", **labels) == before + 1
    assert "ducks" not in written.text + http.get("/metrics").text


def test_the_official_client_shows_the_id(client):
    with pytest.raises(openai.NotFoundError) as refused:
        client.models.retrieve("other", extra_headers={"X-Request-Id": "trace-1"})
    assert refused.value.request_id == "trace-1"


@pytest.mark.parametrize("path", ["/", "/health", "/page/main.js", "/nothing"])
@pytest.mark.parametrize(
    ("given_id", "kept"),
    [(b"a=1", True), (b"x" * 128, True), (b"x" * 129, False), (b"a b", False), (b"\xff", False)],
)
def test_every_response_has_the_clients_id_or_a_new_one(http, path, given_id, kept):
    (returned,) = http.get(path, headers={"X-Request-Id": given_id}).headers.get_list("x-request-id")
    assert returned == given_id.decode() if kept else re.fullmatch("req_[0-9a-f]{32}", returned)


def test_a_stream_that_fails_after_its_200_has_the_status_of_its_error(server, http, logged):
    written = logged()

    def fail(*_):
        raise EngineError("The ducks broke.")

    with graph_calls(server.service.omni, "thinker", before=fail):
        response = http.post(CHAT, json=ASK | {"stream": True}, headers={"X-Request-Id": "failing"})
    assert response.status_code == 200 and '"request_id": "failing"' in response.text
    entry = written.one(id="failing", message="request")
    assert (entry["level"], entry["status"], entry["error"]) == ("ERROR", 500, "engine_error")
    assert "ducks" not in written.text


def test_a_bug_is_logged_under_the_requests_id(server, http, logged):
    written = logged()
    with patch.object(server.service, "check_model", side_effect=KeyError("ducks")):
        http.post(CHAT, json=ASK, headers={"X-Request-Id": "bug"})
    assert written.one(id="bug", message="request")["error"] == "internal_error"
    assert "KeyError" in written.entries(id="bug")[0]["message"] and "ducks" not in written.text


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_is_logged_as_499(server, logged, stream):
    written = logged()
    with held_engine(server.service) as (_, reached):
        with unread_request(server.url, ASK | {"stream": stream}):
            wait_until(reached.is_set)
        entry = written.one(route=CHAT)
    assert (entry["level"], entry["status"], entry["error"]) == ("INFO", 499, "client_left")


@pytest.mark.parametrize(("method", "path"), [("GET", "/health"), ("HEAD", "/health"), ("GET", "/")])
def test_probes_and_the_page_are_logged_only_at_debug(http, logged, method, path):
    for level, expected in (("info", 0), ("debug", 1)):
        written = logged(log_level=level)
        assert http.request(method, path).status_code == 200
        written.one(id=http.get("/v1/models").headers["x-request-id"])
        assert len(written.entries(route=path)) == expected


def test_the_series_that_alerts_watch_exist_before_their_first_event():
    shown = TestClient(create_app(Service(ServerConfig(compiled=""))), "http://localhost").get("/metrics")
    for route in (CHAT, "/invocations", "/v1/realtime", "/v1/realtime:response"):
        for status in (429, 500, 503):
            assert f'qwen25_omni_requests_total{{route="{route}",status="{status}"}} 0.0' in shown.text
    assert 'qwen25_omni_tokens_total{kind="speech"} 0.0' in shown.text


def test_an_idle_session_that_a_stop_ends_is_no_error(server, logged, monkeypatch):
    written = logged()
    with dial(server, additional_headers={"X-Request-Id": "idle"}) as connection:
        next_event(connection)
        monkeypatch.setattr(server.service.lifecycle, "state", "stopping")
        monkeypatch.setattr("qwen25_omni_neuron.serving.realtime.lifetime.AWAY_SECONDS", 0)
        ending(connection)
    entry = written.one(id="idle")
    assert (entry["level"], entry["status"], entry["error"]) == ("INFO", 101, "server_stopping")


def test_settings_that_cannot_work_are_warned_of(compiled):
    settings = {"allowed_hosts": ("https://ducks.example", "geese.example"), "max_new_tokens": 99_999}
    config = ServerConfig(compiled=str(compiled), log_format="json", **settings)
    with redirect_stderr(Log()) as written:
        log_start(config)
    (service := Service(config)).load(preload=False)
    service.close()
    hosts, limit = (entry["message"] for entry in written.entries(level="WARNING"))
    assert hosts.startswith("--allow-host https://ducks.example") and limit.startswith("--max-new-tokens")


def test_a_session_and_each_of_its_turns_have_a_line(server, logged):
    written, turn = logged(), "/v1/realtime:response"
    with realtime_call(server, audio=PUSH_TO_TALK, output_modalities=["text"], max_output_tokens=3) as call:
        call.write("ducks")
        done = call.respond()[-1]["response"]
        first = written.one(response_id=done["id"])
        with held_engine(server.service):
            call.send("response.create")
            cancelled = call.until("response.created")[-1]["response"]["id"]
            call.send("response.cancel")
            second = written.one(response_id=cancelled)
        call.send("response.cancel")
        refused = written.one(error="response_cancel_not_active")
    session = written.one(route="/v1/realtime")
    assert (first["route"], first["status"], first["text_tokens"]) == (
        turn,
        200,
        done["usage"]["output_tokens"],
    )
    assert (second["route"], second["status"], second["error"]) == (turn, 499, "client_cancelled")
    assert session["status"] == 101 and session.keys().isdisjoint({"error", "text_tokens"})
    assert first["id"] == second["id"] == refused["id"] == session["id"]
    assert "ducks" not in written.text


def test_a_session_that_is_refused(server, logged):
    written = logged()
    with dial(server, "?model=ducks", additional_headers={"X-Request-Id": "call"}) as connection:
        assert connection.response.headers["x-request-id"] == "call"
        ending(connection)
    assert written.one(id="call")["error"] == "model_not_found"


def test_metrics_of_the_cache_the_device_and_the_listeners(server, http, logged):
    def read():
        names = ("thinker", "talker", "dit", "vision")
        device = {name: sample(server, "device_seconds_total", component=name) for name in names}
        return device | {name: sample(server, f"{name}_total") for name in ("cached_tokens", "dry_seconds")}

    written, reply = logged(), http.post(CHAT, json=SPOKEN).json()["choices"][0]["message"]["content"]
    messages = [*SPOKEN["messages"], {"role": "assistant", "content": reply}, *user("More")]
    before = read()
    response = http.post(CHAT, json=SPOKEN | {"messages": messages, "stream": True})
    entry = written.one(id=response.headers["x-request-id"])
    added = {name: value - before[name] for name, value in read().items()}
    assert added["cached_tokens"] == entry["cached_tokens"] > 0
    assert added["dry_seconds"] == pytest.approx(entry["dry_seconds"], abs=1e-3)
    assert min(added["thinker"], added["talker"], added["dit"]) > added["vision"] == 0


@given(st.lists(st.tuples(st.floats(0, 5), st.floats(0.01, 5)), max_size=8))
def test_the_dry_seconds_of_an_eager_reader_are_a_players_gaps(steps):
    record, now, chunks, gaps = Record(), 0.0, [], 0.0
    for wait, seconds in steps:
        gaps += record.play(seconds, now, now := now + wait)
        chunks.append((now, seconds))
    assert gaps == pytest.approx(sum(gaps_between(chunks)))


def test_a_reader_that_pauses_has_not_run_dry():
    record = Record()
    assert [record.play(1, *times) for times in ((0, 3), (60, 60), (60, 63))] == [0, 0, 2]


@pytest.mark.parametrize("form", LOG_FORMATS)
def test_no_text_can_forge_a_line(form):
    start_logging(ServerConfig(compiled="", log_format=form))

    @given(st.text(st.characters() | st.sampled_from('\n\r\x1b\x85\u2028 "=\ud800')))
    def check(text):
        entry = log.makeRecord("", logging.INFO, "", 0, "%s", (text,), None, extra={"fields": {"id": text}})
        line = log.handlers[0].format(entry)
        assert line.isascii() and line.replace("\x7f", "").isprintable()
        if form == "json":
            assert json.dumps(json.loads(line)["id"]) == json.dumps(text)
        else:
            assert re.match(r"\d{4}-\d\d-\d\dT[\d:.]{12}Z INFO ", line)
            assert line.endswith(f" id={json.dumps(text)}") or re.fullmatch(r'[^\s"=]+', text)

    check()


def test_progress_and_the_libraries_warnings_join_the_log_but_not_their_chatter(logged, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    written = logged(log_level="debug")
    with Progress().task("Loading", 1, "tensors"):
        Progress(False).warn("Careful")
    logging.getLogger("websockets").info("ducks")
    logging.getLogger("asyncio").error("Lost", exc_info=KeyError("ducks"))
    warnings.showwarning("Old", UserWarning, "library.py", 1)
    assert [each["level"] for each in written.entries()] == ["INFO", "WARNING", "INFO", "ERROR", "WARNING"]
    assert "KeyError" in written.text and "ducks" not in written.text
