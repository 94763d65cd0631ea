"""Measures what Ray's proxy and `Front` spend on voices and sessions, on a local Ray on loopback.

python perf_test/ingress.py [--voices 192] [--sessions 12] [--fronts 1]

No model is fast enough here to load them, so the replica plays stored replies at the pace of real time.
Each voice hears one reply. A session does too, while its microphone sends without a break.

The load that fills a core is scaled from each process's CPU time. The cost goes by messages more than by
bytes. Nearer the limit, each message costs less and comes later. The clients share the machine with Ray,
which adds to the lateness.
"""

import argparse
import asyncio
import base64
import json
import os
import random
import secrets
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import accumulate

# Ray reads these as it is imported. The second keeps it on loopback.
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
os.environ.setdefault("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")

import httpx
import numpy as np
import psutil
from fastapi import FastAPI, WebSocket
from fastapi.responses import StreamingResponse
from ray import serve
from websockets.asyncio.client import ClientConnection, connect

from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.http.responses import encode_event
from qwen25_omni_neuron.serving.replicas.application import UNLIMITED
from qwen25_omni_neuron.serving.replicas.front import Front
from qwen25_omni_neuron.serving.replicas.launch import _local_ray
from qwen25_omni_neuron.serving.replicas.replica import Replica

# The projection's reply: 30 tokens and 9 s of speech. These are the engine's chunks of it, with the default
# buckets, at chat's default quality and at a session's.
TOKENS, TOKEN_SECONDS, REPLY_SECONDS = 30, 0.03, 9
CHAT_CHUNKS_MS = [240, 240, 240, 385, 720, 1680, 2560, 1040, 1560, 335]
SESSION_CHUNKS_MS = [160, 200, 200, 200, 200, 385, 720, 1680, 2560, 1040, 1320, 335]
# Each event's other fields, such as ids. A session's reply also has events that open and close it.
ENVELOPE = {"fields": "x" * 180}
SESSION_OPENING, SESSION_CLOSING = 4, 5
BYTES_A_MS = 48
SPREAD_SECONDS = 4  # over which the clients start
ROLES = {"proxy": "ProxyActor", "Front": ":Front", "replica": ":Player"}

Script = list[tuple[float, dict]]  # each event, and when it is due
Lateness = dict[str, list[float]]


def sound(ms: int) -> str:
    return base64.b64encode(random.randbytes(ms * BYTES_A_MS)).decode()


def script(chunks_ms: list[int], opening: int, closing: int) -> Script:
    """A chunk is due as the one before it runs out."""
    starts = accumulate(chunks_ms, initial=0)
    events = [(start / 1000, {"audio": sound(ms)}) for start, ms in zip(starts, chunks_ms, strict=False)]
    times = [0] * opening + [token * TOKEN_SECONDS for token in range(TOKENS)] + [REPLY_SECONDS] * closing
    events += [(due, {}) for due in times]
    return [(due, ENVELOPE | event | {"due": due}) for due, event in sorted(events, key=lambda pair: pair[0])]


async def paced(events: Script) -> AsyncIterator[dict]:
    began = time.monotonic()
    for due, event in events:
        await asyncio.sleep(began + due - time.monotonic())
        yield event


class Player(Replica):
    """The real replica's way in and out, around an app with no engine."""

    def __init__(self) -> None:
        self._app = app = FastAPI()
        chat, reply = (
            script(CHAT_CHUNKS_MS, 1, 3),
            script(SESSION_CHUNKS_MS, SESSION_OPENING, SESSION_CLOSING),
        )

        @app.post("/v1/chat/completions")
        async def stream() -> StreamingResponse:
            events = (encode_event(event) async for event in paced(chat))
            return StreamingResponse(events, media_type="text/event-stream")

        @app.websocket("/v1/realtime")
        async def session(websocket: WebSocket) -> None:
            async def speak() -> None:
                async for event in paced(reply):
                    await websocket.send_json(event)

            await websocket.accept()
            await websocket.receive_json()
            speaking, late = asyncio.ensure_future(speak()), []
            while "audio" in (event := await websocket.receive_json()):
                late.append(time.monotonic() - event["at"])  # one machine's processes share this clock
            await speaking
            await websocket.send_json({"microphone": late})
            await websocket.close()

    async def answer(self, front: object, scope: dict, body: bytes, _: str | None) -> AsyncIterator[dict]:
        """It has no cache, so it holds no conversation."""
        async for message in super().answer(front, scope, body, None):
            yield message

    async def check_health(self) -> None:
        """It has no engine to check."""


def chunk_lateness(events: list[tuple[float, dict]], chunks_ms: list[int]) -> list[float]:
    """From each event and the seconds after the request at which it came."""
    chunks = [(came, event) for came, event in events if "audio" in event]
    sizes = [len(event["audio"]) * 3 // 4 // BYTES_A_MS for _, event in chunks]
    if sizes != chunks_ms:
        raise RuntimeError(f"A reply came in chunks of {sizes} ms.")
    return [came - event["due"] for came, event in chunks]


async def listen(client: httpx.AsyncClient) -> Lateness:
    began, body = time.monotonic(), {"messages": [{"role": "user", "content": "Tell me about ducks."}]}
    async with client.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = (line async for line in response.raise_for_status().aiter_lines() if line)
        events = [(time.monotonic() - began, json.loads(line.removeprefix("data: "))) async for line in lines]
    return {"speech": chunk_lateness(events, CHAT_CHUNKS_MS)}


async def talk(websocket: ClientConnection, append_ms: int) -> None:
    began, appends = time.monotonic(), REPLY_SECONDS * 1000 // append_ms
    for number in range(appends):
        await asyncio.sleep(began + number * append_ms / 1000 - time.monotonic())
        event = {"type": "input_audio_buffer.append", "audio": sound(append_ms), "at": time.monotonic()}
        await websocket.send(json.dumps(event))
    await websocket.send(json.dumps({"type": "input_audio_buffer.commit"}))


async def converse(append_ms: int, client: httpx.AsyncClient) -> Lateness:
    url = str(client.base_url.copy_with(scheme="ws", path="/v1/realtime"))
    headers = {"Authorization": client.headers["Authorization"]}
    async with connect(url, additional_headers=headers, proxy=None, open_timeout=60) as websocket:
        began = time.monotonic()
        await websocket.send(json.dumps({"type": "response.create"}))
        talking = asyncio.ensure_future(talk(websocket, append_ms))
        events = [(time.monotonic() - began, json.loads(message)) async for message in websocket]
        await talking
    heard = events[-1][1]["microphone"]
    if len(heard) * append_ms != REPLY_SECONDS * 1000:
        raise RuntimeError(f"The replica got {len(heard)} appends of {append_ms} ms.")
    return {"speech": chunk_lateness(events, SESSION_CHUNKS_MS), "microphone": heard}


def processor_seconds() -> Counter[tuple[str, int]]:
    """By each process's role and id."""
    seconds = Counter({("clients", os.getpid()): time.process_time()})
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            title = "".join(child.cmdline()[:1])
            role = next((role for role, mark in ROLES.items() if mark in title), "the rest of Ray")
            seconds[role, child.pid if role in ROLES else 0] += sum(child.cpu_times()[:2])
    return seconds


async def measure(
    client: httpx.AsyncClient, name: str, count: int, user: Callable[[httpx.AsyncClient], Awaitable[Lateness]]
) -> None:
    async def start(number: int) -> Lateness:
        await asyncio.sleep(SPREAD_SECONDS * number / count)
        return await user(client)

    before = processor_seconds()
    results = await asyncio.gather(*map(start, range(count)))
    costs = {key: spent / (count * REPLY_SECONDS) for key, spent in (processor_seconds() - before).items()}
    print(f"{count} {name}")
    listed = ", ".join(f"{role} {1000 * cost:.1f}" for (role, _), cost in sorted(costs.items()))
    print(f"  CPU ms for each second of one: {listed}")
    cost, role = max((cost, role) for (role, _), cost in costs.items() if role in ("proxy", "Front"))
    print(f"  The busiest is {role}, which fills a core at {1 / cost:.0f}")
    for direction in results[0]:
        late = np.percentile([1000 * each for result in results for each in result[direction]], [50, 99, 100])
        print("  {} is late by {:.0f} ms (median), {:.0f} (p99), {:.0f} (most)".format(direction, *late))


async def run(config: ServerConfig, arguments: argparse.Namespace) -> None:
    async with httpx.AsyncClient(
        base_url=f"http://127.0.0.1:{config.port}",
        headers={"Authorization": f"Bearer {config.api_key}"},
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        timeout=120,
        trust_env=False,
    ) as client:
        for _ in range(10 * arguments.fronts):  # to warm up
            await client.get("/nothing")
        if arguments.voices:
            await measure(client, "chat streams in pcm16", arguments.voices, listen)
        for count in arguments.sessions:
            for ms in (100, 20):
                await measure(client, f"sessions with appends of {ms} ms", count, partial(converse, ms))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--voices", type=int, default=192)
    parser.add_argument("--sessions", type=int, nargs="*", default=[12], help="one run for each count")
    parser.add_argument("--fronts", type=int, default=1, help="the num_replicas of Front")
    arguments = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        config = ServerConfig(compiled="", port=probe.getsockname()[1], api_key=secrets.token_hex())
    deployment = partial(
        serve.deployment,
        max_ongoing_requests=UNLIMITED,
        logging_config={"enable_access_log": False},
        ray_actor_options={"num_cpus": 0},
    )
    front = deployment(serve.ingress()(Front), num_replicas=arguments.fronts)
    with _local_ray():
        with suppress(TimeoutError):  # the deployment waits for the proxy again
            serve.start(http_options={"host": config.host, "port": config.port})
        serve.run(front.bind(config, deployment(Player).bind(), None))
        asyncio.run(run(config, arguments))


if __name__ == "__main__":
    main()
