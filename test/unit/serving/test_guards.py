"""Keys, origins, allowed media, limits, logs and metrics."""

import asyncio
import logging
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import httpx
import pytest
from cachetools import TTLCache
from fastapi.testclient import TestClient

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.serving import turns
from qwen25_omni_neuron.serving.app import create_app
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.service import Service
from support.builds import user
from support.files import image_bytes, web_server
from support.media import picture, write_picture
from support.serving import running_server
from support.spying import graph_calls, wait_until

KEY, SECRET = "the-right-key", "a private prompt"
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def site():
    with web_server() as site:
        yield site


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("allowed")


@pytest.fixture(scope="module")
def strict(compiled, site, folder):
    access = {"api_key": KEY, "allowed_folders": (str(folder),), "allowed_hosts": (site.host,)}
    with running_server(compiled, max_body_mib=1, max_queue=0, stall_seconds=1, **access) as running:
        yield running


@pytest.fixture(scope="module")
def http(strict):
    with httpx.Client(base_url=strict.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=60) as http:
        yield http


def body(*content, **fields):
    return {"messages": user(*content or [SECRET]), "max_tokens": 2, **fields}


def outcome(response):
    return response.status_code, response.json().get("error", {}).get("code")


def look_at(http, url):
    return outcome(http.post(CHAT, json=body({"image_url": str(url)})))


@pytest.mark.parametrize("given", [b"", b"Bearer wrong", b"Bearer \xe9", f"Basic {KEY}", f"Bearer {KEY}x"])
def test_a_wrong_key_is_refused(http, given):
    for method, path in (("POST", CHAT), ("GET", "/v1/models"), ("GET", "/metrics")):
        response = http.request(method, path, headers={"Authorization": given})
        assert outcome(response) == (401, "invalid_api_key")
    assert http.get("/health", headers={"Authorization": given}).status_code == 200


def test_a_key_from_a_file_needs_no_newline_and_a_blank_one_is_refused():
    app = create_app(Service(ServerConfig(compiled="", api_key=f"{KEY}\n")))
    assert TestClient(app).get("/metrics", headers={"Authorization": f"Bearer {KEY}"}).status_code == 200
    with pytest.raises(InputError, match="blank"):
        ServerConfig(compiled="", api_key="\n")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1", "Origin": "http://[::1]:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Host": "other.example"}, 403),
    ],
)
def test_only_a_keyless_server_minds_the_site(server, http, headers, status):
    assert httpx.post(server.url + CHAT, json=body(), headers=headers).status_code == status
    assert http.get("/v1/models", headers=headers).status_code == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "::ffff:192.0.2.1", "omni.example"])
def test_a_host_beyond_loopback_needs_a_key_or_allow_anonymous(host):
    for key in (None, ""):
        with pytest.raises(InputError, match=r"--api-key.*--allow-anonymous"):
            ServerConfig(compiled="", host=host, api_key=key)
    ServerConfig(compiled="", host=host, api_key=KEY)
    ServerConfig(compiled="", host=host, allow_anonymous=True)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "::ffff:127.0.0.1", "localhost"])
def test_loopback_needs_no_key(host):
    ServerConfig(compiled="", host=host)


@pytest.mark.parametrize(
    ("settings", "status", "said"),
    [
        ({}, 403, "loopback_only"),
        ({"allow_anonymous": True}, 200, "qwen25_omni_requests"),
        ({"allow_anonymous": True, "api_key": KEY}, 401, "invalid_api_key"),
    ],
)
def test_a_proxy_that_listens_wider_than_the_host_lets_nobody_in(settings, status, said):
    app = create_app(Service(ServerConfig(compiled="", **settings)))
    response = TestClient(app, "http://192.0.2.1").get("/metrics")  # in this process, with no socket
    assert response.status_code == status
    assert said in response.text


def test_no_file_or_url_by_default(server, site, folder):
    with httpx.Client(base_url=server.url, timeout=60) as http:
        for url in (write_picture(folder / "a.png"), f"{site.url}/unasked"):
            assert look_at(http, url) == (400, "media_not_allowed")
    assert "/unasked" not in site.seen


def test_files_stay_in_the_allowed_folder(http, folder, tmp_path):
    outside = write_picture(tmp_path / "outside.png")
    (folder / "link.png").symlink_to(outside)
    assert look_at(http, write_picture(folder / "a.png").as_uri()) == (200, None)
    for path in (outside, folder / "link.png", folder / ".." / tmp_path.name / outside.name):
        assert look_at(http, path) == (400, "media_not_allowed")


def test_each_redirect_is_checked(http, site):
    with web_server() as other:
        site.routes |= {"/a": image_bytes(picture()), "/near": "/a", "/far": f"{other.url}/a"}
        assert look_at(http, f"{site.url}/near") == (200, None)
        assert look_at(http, f"{site.url}/far") == (400, "media_not_allowed")
        assert not other.seen


def test_a_large_body_is_refused_with_or_without_its_length(http):
    for content in (b" " * (2**20 + 1), iter([b" " * 2**19] * 3)):
        assert outcome(http.post(CHAT, content=content)) == (413, "body_too_large")


def test_a_body_that_stops_arriving(strict):
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 9\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(strict.url).port), timeout=60) as connection:
        connection.sendall(f"{head}\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_a_full_queue_says_when_to_come_back(strict, http):
    service, slots, release = strict.service, strict.service.info.slots, threading.Event()
    held = graph_calls(strict.service.omni, "thinker", before=lambda *_: release.wait(60))
    with held, ThreadPoolExecutor(slots) as pool:
        running = [pool.submit(http.post, CHAT, json=body()) for _ in range(slots)]
        try:
            wait_until(
                lambda: service.omni.engine.health().running + service.omni.engine.health().waiting == slots
            )
            refused, metrics = http.post(CHAT, json=body(stream=True)), http.get("/metrics").text
        finally:
            release.set()
    assert outcome(refused) == (429, "queue_full")
    assert int(refused.headers["Retry-After"]) > 0
    counts = re.findall(r"^qwen25_omni_(?:running_requests|queue_length) (\S+)", metrics, re.MULTILINE)
    assert sum(map(float, counts)) == slots
    assert {each.result().status_code for each in running} == {200}
    wait_until(lambda: service.admission.demand == 0)


def test_spoken_turns_expire_and_are_bounded(monkeypatch):
    now, names = 0, ("first", "second", "third")
    monkeypatch.setattr(turns, "MAX_TURNS", 2)
    monkeypatch.setattr(turns, "TTLCache", partial(TTLCache, timer=lambda: now))
    kept = turns.SpokenTurns()
    for name in names:
        now += 10
        asyncio.run(kept.put(name, name))
    assert [asyncio.run(kept.get(name)) for name in names] == [None, "second", "third"]
    now += turns.LIFETIME_SECONDS - 5
    assert [asyncio.run(kept.get(name)) for name in names] == [None, None, "third"]


def test_logs_hold_no_prompts_or_keys(strict, http, caplog, capfd):
    caplog.set_level(logging.DEBUG, "uvicorn")
    assert http.post(CHAT, json=body()).status_code == 200
    assert http.post(CHAT, json=body(voice=SECRET)).status_code == 400
    assert http.post(CHAT, json=body(), headers={"Authorization": f"Bearer {KEY}x"}).status_code == 401
    for owner, name in ((strict.service, "check_model"), (strict.service.omni, "stream_prompt")):
        with patch.object(owner, name, side_effect=RuntimeError(SECRET)):
            response = http.post(CHAT, json=body())
        assert outcome(response) == (500, "internal_error")
    logged = caplog.text + "".join(capfd.readouterr())
    assert logged.count("failed with RuntimeError") == 2
    assert SECRET not in logged + response.text
    assert KEY not in logged


def test_metrics_count_a_spoken_reply(http):
    def read():
        lines = (line.split() for line in http.get("/metrics").text.splitlines() if line[0] != "#")
        return {name.removeprefix("qwen25_omni_"): float(value) for name, value in lines}

    before = read()
    http.post(CHAT, json=body(voice="Ethan", max_speech_tokens=5, speech_quality="fast", stream=True, seed=0))
    after = read()
    for name in ("first_token_seconds", "first_audio_seconds", "real_time_factor"):
        assert after[f"{name}_count"] == before[f"{name}_count"] + 1
        assert after[f"{name}_sum"] > before[f"{name}_sum"]
    assert (after["queue_length"], after['tokens_total{kind="speech"}']) == (0, 4)
