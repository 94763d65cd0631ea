"""Clients that leave, signals, and engines that die or hang."""

import base64
import json
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from unittest.mock import patch

import httpx
import pytest

from qwen25_omni_neuron.errors import EngineError, InputError
from qwen25_omni_neuron.serving import server as serving
from qwen25_omni_neuron.serving.chat.completion import Completion
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.media_workers import backlog, supervisor
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.serving.service import media as service_media
from support.builds import user
from support.files import image_bytes
from support.media import picture
from support.serving import Running, dial, ending, next_event, running_server, unread_request
from support.spying import graph_calls, held_engine, is_idle, wait_until

ROUTE = "/v1/chat/completions"
LONG = {"messages": user("Tell me about ducks."), "max_tokens": 900}
SHORT = {**LONG, "max_tokens": 8}
PHOTO = {
    **SHORT,
    "messages": user({"image": f"data:;base64,{base64.b64encode(image_bytes(picture())).decode()}"}),
}

# `serve`, whose loading and Thinker wait for files to appear in a folder.
HELD_SERVER = """
import sys
from pathlib import Path
from qwen25_omni_neuron.cli.main import main
from qwen25_omni_neuron.serving.media_workers import backlog, supervisor
from qwen25_omni_neuron.serving.service import Service
from support.spying import graph_calls, wait_until

folder, load = Path(sys.argv[1]), Service.load

def hold(*_):
    (folder / "stepping").touch()
    wait_until((folder / "step").exists, 600)

def held_load(service):
    wait_until((folder / "load").exists)
    load(service)
    service.spy = graph_calls(service.omni, "thinker", before=hold)
    service.spy.__enter__()
    (folder / "loaded").touch()

Service.load = held_load
main(["serve", *sys.argv[2:]])
"""


def post(url, body, **options):
    return httpx.post(url + ROUTE, json=body, timeout=60, **options)


def health(url):
    with suppress(httpx.TransportError):
        response = httpx.get(f"{url}/health")
        return response.status_code, response.json()["status"]


def last_error(response):
    return json.loads(response.text.strip().split("\n")[-1].removeprefix("data: "))["error"]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_slot_and_stops_the_work(server, stream):
    with held_engine(server.service) as (calls, reached):
        with unread_request(server.url, {**LONG, "stream": stream}):
            wait_until(reached.is_set)
            assert server.service.admission.demand == 1
        wait_until(lambda: server.service.admission.demand == 0)
    assert len(calls) == 1


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_the_queue_frees_its_place(server, stream):
    service, slots = server.service, server.service.info.slots
    with held_engine(server.service):
        with ExitStack() as running:
            for _ in range(slots):
                running.enter_context(unread_request(server.url, LONG))
            wait_until(lambda: service.admission.demand == slots)
            with unread_request(server.url, {**LONG, "stream": stream}):
                wait_until(lambda: service.admission.demand == slots + 1)
            wait_until(lambda: service.admission.demand == slots)
        wait_until(lambda: service.admission.demand == 0)
    assert post(server.url, SHORT).status_code == 200


@pytest.fixture
def large_chunks(monkeypatch):
    """Makes each stream's first chunk more than the kernel's buffers hold. Lists the chunks that are made."""
    made, chunk = [], Completion._chunk

    def padded(self, delta, *rest, **named):
        made.append(delta)
        padding = {"padding": " " * (16 << 20)} if "role" in delta else {}
        return chunk(self, delta, *rest, **named) | padding

    monkeypatch.setattr(Completion, "_chunk", padded)
    return made


def configure(monkeypatch, service, **settings):
    for part in (service, service.admission, service.media):
        monkeypatch.setattr(part, "config", replace(part.config, **settings))


def test_a_client_that_stops_reading_is_dropped(server, monkeypatch, large_chunks):
    service = server.service
    configure(monkeypatch, service, stall_seconds=0.2)
    with unread_request(server.url, {**LONG, "stream": True}):
        wait_until(lambda: large_chunks)
        wait_until(lambda: not service.admission._streams and is_idle(service.omni))
    assert len(large_chunks) == 2


def test_slow_readers_hold_no_slot(server, monkeypatch, large_chunks):
    service, slots = server.service, server.service.info.slots
    configure(monkeypatch, service, stall_seconds=600, max_queue=0)
    with ExitStack() as readers:
        for _ in range(slots):
            readers.enter_context(unread_request(server.url, {**SHORT, "stream": True}))
        wait_until(lambda: len(large_chunks) == 2 * slots and is_idle(service.omni))
        assert post(server.url, SHORT).status_code == 200
        assert len(service.admission._streams) == slots, "the slow readers are still being served"
    wait_until(lambda: not service.admission._streams)


@pytest.mark.parametrize("max_voices", [1, None], ids=["for a voice", "for a slot"])
def test_a_request_that_waits_too_long_gets_429(compiled, monkeypatch, max_voices):
    spoken = {**SHORT, "voice": "Ethan", "max_speech_tokens": 27, "speech_quality": "fast"}
    with (
        patch.object(service_media, "MediaWorkers"),
        running_server(compiled, max_voices=max_voices) as server,
    ):
        service, engine = server.service, server.service.omni.engine
        admitted, released = max_voices or service.info.slots, threading.Event()
        # The vocoder has a thread of its own, so the engine goes on admitting while a voice is held there.
        # So has the device, where the Thinker's calls are held.
        runner = engine.model.runner("vocoder")
        run = runner.run
        held = patch.object(runner, "run", lambda *given: (released.wait(), run(*given))[-1])
        if not max_voices:
            engine.model._backends["thinker"]._thread._calls.submit(released.wait)
        with held, ThreadPoolExecutor() as clients:
            try:
                running = [clients.submit(post, server.url, spoken) for _ in range(admitted)]
                wait_until(lambda: engine.health().running + engine.health().waiting == admitted)
                wait_until(lambda: len(service.admission._streams) == admitted and engine.health().running)
                if max_voices:  # text passes the voices that wait
                    assert post(server.url, SHORT).status_code == 200
                configure(monkeypatch, service, max_wait_seconds=0.2)
                refused = [post(server.url, {**spoken, "stream": stream}) for stream in (False, True)]
            finally:
                released.set()
        for response in refused:
            assert (response.status_code, last_error(response)["code"]) == (429, "queue_timeout")
            assert int(response.headers["Retry-After"]) > 0
        assert {each.result().status_code for each in running} == {200}


def test_past_the_backlog_requests_wait_undecoded(server, monkeypatch):
    service, slots, count = server.service, server.service.info.slots, 8
    workers, engine = service.media.workers, service.omni.engine
    monkeypatch.setattr(backlog, "MAX_BYTES", 1000)
    with (
        patch.object(workers, "attempt", wraps=workers.attempt) as decoded,
        ThreadPoolExecutor(32) as clients,
    ):
        with held_engine(service):
            replies = [clients.submit(post, server.url, SHORT) for _ in range(slots)]
            wait_until(lambda: len(service.admission._streams) == slots and engine.health().running)
            replies += [clients.submit(post, server.url, PHOTO) for _ in range(count)]
            # Each must have begun its wait, or it would get the short limit below.
            gate, at_gate = service.media._backlogs[False]._building[False], service.config.decode_workers
            wait_until(lambda: len(service.admission._streams) == slots + decoded.call_count > slots)
            wait_until(lambda: len(gate._waiters or ()) == count - decoded.call_count - at_gate)
            with monkeypatch.context() as patched:
                configure(patched, service, max_wait_seconds=0.5)
                assert last_error(post(server.url, PHOTO))["code"] == "queue_timeout"
            assert decoded.call_count <= service.config.decode_workers
            with unread_request(server.url, {**PHOTO, "voice": "Ethan"}):  # it has a backlog of its own
                wait_until(lambda: service.media._backlogs[True]._bytes)
            wait_until(lambda: not service.media._backlogs[True]._bytes)
        assert [each.result().status_code for each in replies] == [200] * (slots + count)


def test_health_fails_while_the_workers_cannot_restart(compiled, standin, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "RETRY_SECONDS", 0.1)
    weights, others = shutil.copytree(standin, tmp_path / "weights"), set(multiprocessing.active_children())
    options = {"weights": weights, "progress": False}
    with running_server(compiled, decode_workers=1, load_options=options) as server:
        (worker,) = set(multiprocessing.active_children()) - others
        weights.rename(tmp_path / "moved")
        worker.kill()
        wait_until(lambda: health(server.url) == (503, "failed"))
        refused = post(server.url, PHOTO)
        assert (refused.status_code, last_error(refused)["code"]) == (503, "media_workers_failed")
        assert "has no tokenizer" in caplog.text and post(server.url, SHORT).status_code == 200
        (tmp_path / "moved").rename(weights)
        wait_until(lambda: health(server.url) == (200, "ready"))
        assert post(server.url, PHOTO).status_code == 200


def test_workers_that_cannot_start_stop_a_server_but_no_batch_of_text(compiled):
    config = ServerConfig(compiled=str(compiled), port=0, load_options={"progress": False})
    with patch.object(supervisor, "ProcessPool", side_effect=OSError("no more processes")) as started:
        service = Service(config)
        service.load(preload=False)
        service.close()
        assert not started.called
        with pytest.raises(EngineError, match=r"media workers cannot start.*no more processes"):
            serving.serve(config)


def test_the_server_answers_while_a_long_text_is_checked(server, monkeypatch):
    reached, released, parse = threading.Event(), threading.Event(), service_media.parse_messages
    monkeypatch.setattr(
        service_media, "parse_messages", lambda *given: (reached.set(), released.wait(), parse(*given))[-1]
    )
    with ThreadPoolExecutor() as clients:
        try:
            long = clients.submit(post, server.url, {"messages": user("a b " * 2000)})
            wait_until(reached.is_set)
            assert httpx.get(f"{server.url}/health", timeout=60).status_code == 200
        finally:
            released.set()
    assert last_error(long.result())["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("host", "key", "warns"),
    [("0.0.0.0", None, True), ("::", "", True), ("0.0.0.0", "key", False), ("127.0.0.1", None, False)],
)
def test_a_wide_address_without_a_key_gets_a_warning(capsys, host, key, warns):
    serving.log_start(ServerConfig(compiled="", host=host, api_key=key, allow_anonymous=True))
    assert ("no key" in capsys.readouterr().err) == warns


def test_a_port_in_use_is_bad_input():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="--port"):
        serving.serve(ServerConfig(compiled="", port=taken.getsockname()[1]))


def test_a_real_server_from_loading_to_sigterm(compiled, omni, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, key = f"http://127.0.0.1:{port}", {"Authorization": "Bearer sesame"}
    process = subprocess.Popen(
        [sys.executable, "-c", HELD_SERVER, tmp_path, compiled, "--port", str(port)],
        env={**os.environ, "QWEN25_OMNI_API_KEY": "sesame", "PYTHONPATH": os.pathsep.join(sys.path)},
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        wait_until(lambda: health(url), 120)
        assert health(url) == (503, "loading")
        assert post(url, SHORT).status_code == 401
        assert last_error(post(url, SHORT, headers=key))["code"] == "server_loading"
        (tmp_path / "load").touch()
        wait_until((tmp_path / "loaded").exists)
        assert health(url) == (200, "ready")

        running = ThreadPoolExecutor().submit(post, url, SHORT, headers=key)
        wait_until((tmp_path / "stepping").exists)
        with dial(Running(url), additional_headers=key) as session:
            assert next_event(session)["type"] == "session.created"
            process.terminate()
            assert ending(session) == ("server_stopping", 1013)
        wait_until(lambda: health(url) == (503, "stopping"))
        assert last_error(post(url, SHORT, headers=key))["code"] == "server_stopping"
        (tmp_path / "step").touch()
        text = running.result().json()["choices"][0]["message"]["content"]
        assert text == omni.generate(SHORT["messages"], max_new_tokens=8).text
        log = process.communicate(timeout=60)[1]
        assert process.returncode == 0
        stages = (
            "Starting",
            "Loading thinker",
            f" at {url}",
            "Stopping, on SIGTERM",
            "status=200",
            "Stopped",
        )
        assert sorted(stages, key=log.index) == list(stages)
        assert not any(word in log for word in ("sesame", "ducks", "Traceback"))
    finally:
        process.kill()


def serve_until_it_exits(compiled, step, **settings):
    """Runs `serve` here, with one whole and one streamed request. `step` then precedes each Thinker call.

    Returns the exit status and both errors.
    """
    config = ServerConfig(compiled=str(compiled), load_options={"progress": False}, **settings)
    service, listener = Service(config), socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    service.load(preload=False)
    arrived, released, clients = threading.Event(), threading.Event(), ThreadPoolExecutor()

    def before(*_):
        # A call that was queued behind the first can come after both requests have failed.
        wait_until(lambda: arrived.is_set() or service.admission.demand == 2)
        arrived.set()
        step(released)

    with (
        graph_calls(service.omni, "thinker", before=before),
        patch.object(service, "load"),
        patch.multiple(serving, Service=lambda _: service, listen=lambda _: listener, CLOSE_SECONDS=0.2),
        patch.object(os, "_exit", sys.exit),
        pytest.raises(SystemExit) as exited,
    ):
        replies = [clients.submit(post, url, {**LONG, "stream": stream}) for stream in (False, True)]
        serving.serve(config)
    released.set()
    service.close()
    return exited.value.code, [last_error(reply.result()) for reply in replies]


def test_an_engine_that_dies_fails_its_requests_and_the_server(compiled, capsys):
    def die(_):
        raise EngineError("Rank 1 died.", code="rank_died")

    status, errors = serve_until_it_exits(compiled, die)
    assert status == 1 and "Rank 1 died." in capsys.readouterr().err
    assert all("Rank 1 died." in error["message"] for error in errors)


def test_an_engine_that_hangs_fails_its_requests_and_the_server(compiled, capsys):
    status, errors = serve_until_it_exits(compiled, threading.Event.wait, hang_seconds=1.5)
    assert status == 1 and "more than 1.5 s" in capsys.readouterr().err
    assert [error["code"] for error in errors] == ["engine_failed"] * 2


@pytest.mark.parametrize(
    ("signals", "limit"), [([signal.SIGTERM], 0.2), ([signal.SIGTERM, signal.SIGINT], 600)]
)
def test_the_limit_or_a_second_signal_ends_replies_even_on_a_hung_engine(compiled, signals, limit):
    def signal_and_hang(released):
        for number in signals if not released.is_set() else ():
            signal.raise_signal(number)
        released.wait()

    status, errors = serve_until_it_exits(compiled, signal_and_hang, drain_seconds=limit)
    assert status == 1
    assert [error["code"] for error in errors] == ["server_stopping"] * 2


def test_a_connection_sends_small_events_at_once():
    with (
        serving.listen(ServerConfig(compiled="", port=0)) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
