"""Two `cpu` replicas on one real Ray, started by the real command."""

import asyncio
import json
import os
import re
import runpy
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from unittest.mock import AsyncMock, MagicMock

import httpx
import numpy as np
import psutil
import pytest
from websockets.exceptions import ConnectionClosed

from qwen25_omni_neuron.serving.exposure import is_loopback
from support.builds import user
from support.realtime import PUSH_TO_TALK, b64, realtime_call, sound_of, text_of
from support.responses import checked_events, checked_response
from support.serving import MODEL, Running, check_message_limit, dial, drop, ending, refusal, socket_of

pytest.importorskip("ray.serve")
pytestmark = pytest.mark.slow

# The single server's tests and their fixtures, which here get this file's `server`.
CHAT = runpy.run_path(str(Path(__file__).with_name("test_chat.py")))
FIXTURES = ("ask", "spoken", "streamed")
globals().update({name: item for name, item in CHAT.items() if name.startswith("test_") or name in FIXTURES})

LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "OMP_NUM_THREADS": "1"}


def eventually(condition, seconds=300, progressing=lambda: False):
    """Time in which `progressing` holds does not count."""
    last = time.monotonic()
    while not (result := condition()):
        now = time.monotonic()
        seconds -= 0 if progressing() else now - last
        last = now
        assert seconds > 0, "it never happened"
        time.sleep(0.2)
    return result


def wants_the_cpu(process):
    """Whether it or a descendant is running, or is waiting for a core or the disk."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        states = {each.status() for each in (root, *root.children(recursive=True))}
        return bool(states & {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP})


def by_replica(url, sample="running_requests"):
    """Each replica's process id, and its value of a metric."""
    with suppress(httpx.TransportError):
        text = httpx.get(f"{url}/metrics", timeout=60).text
        found = re.findall(rf'^qwen25_omni_{sample}{{replica=".*:(\d+)"}} (.+)$', text, re.MULTILINE)
        return {int(pid): float(value) for pid, value in found}
    return {}


@pytest.fixture(scope="module")
def command(compiled, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--replicas", "2", "--port", str(port), "--served-model-name", MODEL]
    process = subprocess.Popen(
        [sys.executable, "-m", "qwen25_omni_neuron", "serve", str(compiled), *flags],
        env={**os.environ, **LOCAL, "HOME": str(home), "RAY_AUTH_MODE": "disabled"},  # which must not hold
    )
    url = f"http://127.0.0.1:{port}"
    try:
        eventually(
            lambda: process.poll() is not None or len(by_replica(url)) == 2,
            progressing=lambda: wants_the_cpu(process),
        )
        assert process.poll() is None
        yield process, url
    finally:
        if process.poll() is None:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()


@pytest.fixture(scope="module")
def server(command):
    return Running(command[1])


def test_the_page_and_the_guard(http):
    assert "<html" in http.get("/").text
    assert http.get("/v1/models", headers={"Origin": "http://other.example"}).status_code == 403
    assert http.get("/nothing").json()["error"]["code"] == "not_found"


def listeners(process):
    """Each listening socket of the command and its descendants, as a process's name, a host and a port."""
    found = []
    for each in (root := psutil.Process(process.pid), *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            found += [
                (each.name(), *link.laddr) for link in each.net_connections() if link.status == "LISTEN"
            ]
    return found


def test_ray_listens_only_on_loopback_and_wants_its_token(command):
    import grpc

    found = listeners(command[0])
    assert [each for each in found if not is_loopback(each[1])] == []
    (port,) = {port for name, _, port in found if name == "gcs_server"}
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
    with channel, pytest.raises(grpc.RpcError) as refused:
        channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetClusterId")(b"", timeout=120)
    assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_responses_and_the_last_event_when_their_replica_dies(http, omni):
    from ray.exceptions import RayActorError

    from qwen25_omni_neuron.serving.replicas.front import _Forwarded

    body = {"input": "Hello", "max_output_tokens": 4}
    streamed = http.post("/v1/responses", json=body | {"stream": True})
    for response in (
        checked_events(streamed.text)[-1].response,
        checked_response(http.post("/v1/responses", json=body).json()),
    ):
        assert response.output_text == omni.generate(user("Hello"), max_new_tokens=4).text

    async def three_events_and_a_death():
        yield {"type": "http.response.start", "status": 200, "headers": streamed.headers.raw}
        for event in streamed.content.split(b"\n\n")[:3]:
            yield {"type": "http.response.body", "body": event + b"\n\n", "more_body": True}
        raise RayActorError

    messages, sent = three_events_and_a_death(), []
    replicas = MagicMock()
    replicas.answer.remote.return_value.__aiter__ = lambda _: messages
    scope = {"type": "http", "path": "/v1/responses"}
    asyncio.run(
        _Forwarded(replicas, None, b"")(scope, asyncio.Event().wait, AsyncMock(side_effect=sent.append))
    )
    events = checked_events(b"".join(message.get("body", b"") for message in sent).decode())
    assert (len(events), events[-1].code) == (4, "replica_died")


def test_a_follow_up_works_on_each_replica(server, ask, omni):
    audio = ask(**CHAT["speech"](max_speech_tokens=2)).choices[0].message.audio
    said = {"role": "assistant", "content": audio.transcript}
    expected = omni.generate([*user("Hello"), said, *user("More")], max_new_tokens=4).text
    messages = [*user("Hello"), {"role": "assistant", "audio": {"id": audio.id}}, *user("More")]

    def replies_after_a_round():
        with ThreadPoolExecutor(4) as pool:
            assert {each.choices[0].message.content for each in pool.map(ask, [messages] * 4)} == {expected}
        return eventually(
            lambda: len(counts := by_replica(server.url, "first_token_seconds_count")) == 2 and counts
        )

    # Reports lag, so only a count that has grown twice is sure to include a follow-up.
    counts = replies_after_a_round()
    for _ in range(2):
        counts = eventually(
            lambda old=counts: (new := replies_after_a_round()) and all(new[p] > old[p] for p in old) and new
        )


def test_conversations_return_to_the_replica_that_has_them(server, ask):
    def reused(number):
        messages, shares = user(f"{number} " + "~" * 40), []
        for _ in range(4):
            usage = ask(messages, max_tokens=1).usage
            shares.append((usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens))
            messages = [*messages, {"role": "assistant", "content": "Yes"}, *user("More")]
        return [cached >= before for (_, before), (cached, _) in pairwise(shares)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(reused, range(8))) == [[True] * 3] * 8


def test_the_guard_and_the_limits_of_a_session(server):
    assert refusal(server, origin="http://other.example") == (403, "cross_site_request")
    with dial(server, "?model=other", subprotocols=["realtime"]) as connection:
        assert connection.subprotocol == "realtime"
        assert ending(connection) == ("model_not_found", 1008)
    check_message_limit(server)


def test_sessions_are_spread_keep_their_order_and_are_freed(server):
    with ExitStack() as stack:
        calls = [stack.enter_context(realtime_call(server, audio=PUSH_TO_TALK)) for _ in range(6)]
        eventually(lambda: sum(by_replica(server.url, "sessions").values()) == len(calls))
        assert all(by_replica(server.url, "sessions").values())
        clips = [
            np.random.default_rng(seed).integers(-9000, 9000, 12000, "<i2") for seed in range(len(calls))
        ]
        for call, clip in zip(calls, clips, strict=True):
            call.play(clip, piece=480)
            call.send("input_audio_buffer.commit")
        for call, clip in zip(calls, clips, strict=True):
            heard = call.retrieve(call.until("conversation.item.done")[-1]["item"]["id"])
            assert heard["content"][0]["audio"] == b64(clip)
        reply = calls[0].respond(max_speech_tokens=151)  # long enough for all its words
        assert sound_of(reply)
        assert text_of(reply) == reply[-1]["response"]["output"][0]["content"][0]["transcript"]
        for call in calls[::2]:
            drop(socket_of(call))
    eventually(lambda: list(by_replica(server.url, "sessions").values()) == [0, 0])


def outcome(http, question, stream):
    """The text that arrived, and the error that ended it, if one did."""
    body = {"messages": user(question), "max_tokens": 100, "stream": stream}
    response = http.post("/v1/chat/completions", json=body, timeout=300)
    if response.status_code != 200:
        assert response.status_code == 503
        return "", response.json()["error"]
    if not stream:
        return response.json()["choices"][0]["message"]["content"], None
    *events, last = (line.removeprefix("data: ") for line in response.text.strip().split("\n\n"))
    text = "".join(json.loads(event)["choices"][0]["delta"].get("content") or "" for event in events)
    return text, None if last == "[DONE]" else json.loads(last)["error"]


@pytest.fixture
def calls(server):
    """Idle sessions, with some on each replica."""
    with ExitStack() as stack:
        calls = []

        def on_each_replica():
            calls.append(stack.enter_context(realtime_call(server)))
            counts = by_replica(server.url, "sessions").values()
            return len(counts) == 2 and all(counts)

        eventually(on_each_replica)
        yield calls


def fate(call):
    """The code with which a session has ended, or None if it still answers."""
    with suppress(ConnectionClosed):
        call.send("input_audio_buffer.clear")
    return call.receive().get("error", {}).get("code")


def test_a_replica_dies_under_load(command, http, omni, calls):
    process, url = command
    questions = [f"Tell me about {number} ducks." for number in range(8)]
    expected = {question: omni.generate(user(question), max_new_tokens=100).text for question in questions}
    outcomes, stop = [], threading.Event()

    def keep_asking(question, stream):
        while not stop.is_set():
            outcomes.append((question, *outcome(http, question, stream)))

    def a_kill_hits_a_request():
        busy = eventually(lambda: [pid for pid, running in by_replica(url).items() if running > 1])
        children = {child.pid: child for child in psutil.Process(process.pid).children(recursive=True)}
        if busy[0] not in children:  # the last report of one that is dead already
            return None
        children[busy[0]].kill()
        seen = len(outcomes)
        eventually(lambda: sum(error is None for *_, error in outcomes[seen:]) >= 12)
        return busy[0] if any(error for *_, error in outcomes) else None

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(keep_asking, question, bool(n % 2)) for n, question in enumerate(questions)]
        try:
            victim = eventually(a_kill_hits_a_request)
        finally:
            stop.set()
    for client in clients:
        client.result()
    for question, text, error in outcomes:
        if error:
            assert error["code"] == "replica_died"
            assert expected[question].startswith(text)
        else:
            assert text == expected[question]
    assert {fate(call) for call in calls} - {None} == {"replica_died"}
    eventually(
        lambda: len(by_replica(url).keys() - {victim}) == 2, progressing=lambda: wants_the_cpu(process)
    )
    assert outcome(http, questions[0], False) == (expected[questions[0]], None)


@pytest.mark.parametrize("title", [":Front", "ProxyActor"])
def test_sessions_are_freed_when_the_ingress_dies(command, calls, title):
    process, url = command
    victims = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            victims += [child] if re.match(f"ray::.*{title}", " ".join(child.cmdline())) else []
    (victim,) = victims
    victim.kill()
    eventually(lambda: list(by_replica(url, "sessions").values()) == [0, 0])


def test_sigterm_ends_every_session_and_process(command, calls):
    process, _ = command
    children = psutil.Process(process.pid).children(recursive=True)

    def is_alive(child):
        with suppress(psutil.NoSuchProcess):
            return child.is_running() and child.status() != psutil.STATUS_ZOMBIE

    process.terminate()
    assert {ending(socket_of(call)) for call in calls} == {("server_stopping", 1013)}
    assert process.wait(180) == 0
    eventually(lambda: not any(map(is_alive, children)), 90)
