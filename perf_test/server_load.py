"""Starts a server on loopback, loads it, and checks every reply against the Python API's.

python perf_test/server_load.py COMPILED [--requests 1000] [--clients 32]
python perf_test/server_load.py COMPILED --overhead [--requests 48]

COMPILED must be float32, where a reply does not depend on its batch. It exits 1 if a target is missed.
"""

import argparse
import asyncio
import base64
import io
import json
import os
import random
import secrets
import socket
import subprocess
import sys
import time
import wave
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx
import numpy as np
import psutil
from PIL import Image

from qwen25_omni_neuron import AudioChunk, Omni

Answer = tuple[str, np.ndarray]  # the text and the speech

ROUTE = "/v1/chat/completions"
KINDS = ["text", "image", "text", "audio", "text", "speech"]
CASES = 48
PCM_STEPS = 4  # of 32,768: rounding to 16 bits, and float32 sums in another batch
MAX_GROWTH = 0.05
MAX_OVERHEAD = 0.10
MALFORMED = [
    b'{"messages": [',
    b"\xff\xfe",
    b'{"messages": []}',
    b'{"messages": [{"role": "user", "content": 7}]}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "n": 2}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "voice": "Nobody", "stream": true}',
    b'{"messages": [{"role": "user", "content": [{"type": "image", "image": "data:;base64,AA=="}]}]}',
]


@dataclass
class Case:
    kind: str
    messages: list
    options: dict
    stream: bool

    def body(self, **changes: object) -> dict:
        options = dict(self.options)
        body = {"messages": self.messages, "stream": self.stream, "max_tokens": options.pop("max_new_tokens")}
        if "voice" in options:
            body["audio"] = {"voice": options.pop("voice"), "format": "pcm16"}
        return body | options | changes


def make_case(number: int, tokens: int) -> Case:
    """Each has its own prompt and seed, so a reply that reaches the wrong client is noticed."""
    kind, noise, file = KINDS[number // 2 % len(KINDS)], np.random.default_rng(number), io.BytesIO()
    content = [{"type": "text", "text": f"Tell me about duck {number}."}]
    options = {"max_new_tokens": tokens, "temperature": 1.0, "seed": number}
    if kind == "speech":
        options |= {"voice": "Chelsie", "max_speech_tokens": tokens, "speech_quality": "fast"}
    elif kind == "image":
        Image.fromarray(noise.integers(256, size=(56, 56, 3), dtype=np.uint8)).save(file, "PNG")
    elif kind == "audio":
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, 16000, 0, "NONE", ""))
            sound.writeframes(noise.integers(-3000, 3000, size=8000, dtype=np.int16).tobytes())
    if data := base64.b64encode(file.getvalue()).decode():
        media_type = {"image": "image/png", "audio": "audio/wav"}[kind]
        content.append({"type": kind, kind: f"data:{media_type};base64,{data}"})
    return Case(kind, [{"role": "user", "content": content}], options, stream=number % 2 == 1)


def ask_engine(omni: Omni, case: Case) -> Answer:
    if not case.stream:
        reply = omni.generate(case.messages, **case.options)
        return reply.text, np.zeros(0) if reply.audio is None else reply.audio
    events = list(omni.stream(case.messages, **case.options))
    chunks = [event.audio for event in events if isinstance(event, AudioChunk)]
    return events[-1].text, np.concatenate([np.zeros(0), *chunks])


async def ask_server(client: httpx.AsyncClient, case: Case) -> Answer:
    response = (await client.post(ROUTE, json=case.body())).raise_for_status()
    if case.stream:
        *events, last = [line.removeprefix("data: ") for line in response.text.split("\n") if line]
        if last != "[DONE]":
            raise EOFError(last)
        parts = [json.loads(event)["choices"][0]["delta"] for event in events]
    else:
        parts = [response.json()["choices"][0]["message"]]
    text = "".join(part.get("content") or part.get("audio", {}).get("transcript", "") for part in parts)
    pcm = b"".join(base64.b64decode(part.get("audio", {}).get("data", "")) for part in parts)
    return text, np.frombuffer(pcm, "<i2") / 32768


def agree(got: Answer, expected: Answer) -> bool:
    same_size = got[0] == expected[0] and len(got[1]) == len(expected[1])
    return same_size and np.allclose(got[1], expected[1], rtol=0, atol=PCM_STEPS / 32768)


@contextmanager
def own_server(compiled: str) -> Iterator[tuple[subprocess.Popen, dict]]:
    """Yields the process, and the settings of a client. The key keeps clients from any other server."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    key, url = secrets.token_hex(), f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "qwen25_omni_neuron", "serve", compiled, "--port", str(port)]
    process = subprocess.Popen(command, env={**os.environ, "QWEN25_OMNI_API_KEY": key})
    try:
        yield process, {"base_url": url, "headers": {"Authorization": f"Bearer {key}"}}
    finally:
        process.terminate()
        try:
            print(f"The server exited with {process.wait(120)}.")
        finally:
            process.kill()


async def until_ready(client: httpx.AsyncClient, process: subprocess.Popen) -> None:
    async with asyncio.timeout(1800):
        while process.poll() is None:
            with suppress(httpx.TransportError):
                if (await client.get("/health")).is_success:
                    return
            await asyncio.sleep(0.2)
    sys.exit("The server did not start.")


async def abandon(client: httpx.AsyncClient, case: Case, chance: random.Random) -> None:
    """Leaves a long reply after its first bytes, or after a random wait, which may be in the queue."""
    with suppress(TimeoutError):
        async with asyncio.timeout(chance.uniform(0.01, 5)):
            async with client.stream("POST", ROUTE, json=case.body(max_tokens=200)) as response:
                await anext(response.raise_for_status().aiter_raw())


async def one_request(
    client: httpx.AsyncClient, number: int, cases: list[Case], expected: list[Answer]
) -> str:
    chance = random.Random(number)
    index = chance.randrange(len(cases))
    try:
        if number % 10 == 3:
            response = await client.post(ROUTE, content=chance.choice(MALFORMED))
            return "refused" if response.status_code == 400 else f"FAILED: status {response.status_code}"
        if number % 10 == 7:
            await abandon(client, cases[index], chance)
            return "abandoned"
        right = agree(await ask_server(client, cases[index]), expected[index])
        return "right" if right else f"FAILED: wrong {cases[index].kind}"
    except httpx.HTTPStatusError as error:
        return f"FAILED: status {error.response.status_code}"
    except (httpx.TransportError, EOFError) as error:
        return f"FAILED: lost ({error!r})"


def resident_mib(process: subprocess.Popen) -> int:
    """Of the server and all its workers. Pages that they share count once for each."""
    server = psutil.Process(process.pid)
    return sum(each.memory_info().rss for each in [server, *server.children(recursive=True)]) >> 20


async def load(
    client: httpx.AsyncClient, process: subprocess.Popen, omni: Omni, arguments: argparse.Namespace
) -> bool:
    cases = [make_case(number, arguments.tokens or 6) for number in range(CASES)]
    expected = [ask_engine(omni, case) for case in cases]
    omni.close()
    assert len({text for text, _ in expected}) == CASES, "equal replies would hide a crossed one"
    total = arguments.requests or 1000
    numbers, outcomes, memory = iter(range(total)), Counter(), []

    async def one_client() -> None:
        for number in numbers:
            outcome = await one_request(client, number, cases, expected)
            outcomes[outcome] += 1
            if outcomes.total() % max(total // 10, 1) == 0:
                memory.append(resident_mib(process))
                print(f"{outcomes.total()} done, {memory[-1]} MiB", flush=True)

    await until_ready(client, process)
    started = time.perf_counter()
    await asyncio.gather(*(one_client() for _ in range(arguments.clients)))
    print(f"{dict(outcomes)} in {time.perf_counter() - started:.0f} s")
    await asyncio.sleep(1)  # for the server to see the last client leave
    metrics = (await client.get("/metrics")).text.splitlines()
    gauges = dict(line.rsplit(" ", 1) for line in metrics if not line.startswith("#"))
    left = [float(gauges[f"qwen25_omni_{name}"]) for name in ("running_requests", "queue_length")]
    warm = memory[len(memory) // 4]
    growth = memory[-1] / warm - 1
    print(f"Running or waiting at the end: {left}. Memory after warm-up: {warm} MiB, then {growth:+.1%}.")
    return not any("FAILED" in each for each in outcomes) and left == [0, 0] and growth < MAX_GROWTH


async def overhead(
    client: httpx.AsyncClient, process: subprocess.Popen, omni: Omni, arguments: argparse.Namespace
) -> bool:
    """One request at a time, to each side in turn. None repeats, so neither side's caches help."""
    await until_ready(client, process)
    engine, server, warm_up, right = Counter(), Counter(), 2 * len(KINDS), True
    for number in range(warm_up + (arguments.requests or CASES)):
        case = make_case(number, arguments.tokens or 64)
        started = time.perf_counter()
        expected = ask_engine(omni, case)
        between = time.perf_counter()
        got = await ask_server(client, case)
        ended = time.perf_counter()
        right &= agree(got, expected)
        for kind in (case.kind, "all") if number >= warm_up else ():
            engine[kind] += between - started
            server[kind] += ended - between
    for kind in sorted(engine):
        added = server[kind] / engine[kind] - 1
        print(f"{kind}: engine {engine[kind]:.2f} s, server {server[kind]:.2f} s, {added:+.1%}")
    print("Replies agree." if right else "Replies DIFFER.")
    return right and server["all"] / engine["all"] - 1 < MAX_OVERHEAD


async def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("compiled")
    parser.add_argument("--requests", type=int)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--tokens", type=int, help="of each reply: 6, or 64 with --overhead")
    parser.add_argument("--overhead", action="store_true", help="compare with the engine alone")
    arguments = parser.parse_args()
    # Shorter than the server's 5 s, so that no request meets a connection that is being closed.
    limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
    with (
        own_server(arguments.compiled) as (process, settings),
        Omni.load(arguments.compiled, preload=True, progress=False) as omni,
    ):
        async with httpx.AsyncClient(**settings, limits=limits, timeout=300, trust_env=False) as client:
            return await (overhead if arguments.overhead else load)(client, process, omni, arguments)


if __name__ == "__main__":
    sys.exit(0 if asyncio.run(main()) else 1)
