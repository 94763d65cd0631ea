"""Starts a server on loopback, loads it, and checks every reply against the Python API's.

python perf_test/server_load COMPILED [--requests 1000] [--clients 32]
python perf_test/server_load COMPILED --overhead [--requests 48]

COMPILED must be float32, where a reply does not depend on its batch.

The load is a shuffled mix of the requests and sessions in `KINDS`, streamed and not. A tenth are malformed
and a tenth are abandoned. It exits 1 if a reply is wrong or lost, a malformed request is accepted, the server
counts a 5xx or is not idle at the end, or memory grows by 5% after the first quarter of the run.

--overhead times the same chat requests through the server and through the engine alone, in turn, and exits 1
if the server adds 10%. Run it with OMP_NUM_THREADS=1. The trip to a media worker and each streamed event cost
the same for any model, so a tiny stand-in overstates the server's share.
"""

import argparse
import asyncio
import os
import random
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import combinations, product
from typing import IO

import httpx
import psutil
import routes
from answers import Answer, FaultError
from prometheus_client.parser import text_string_to_metric_families
from sessions import Session
from websockets.exceptions import WebSocketException

from qwen25_omni_neuron import Omni

Case = routes.Post | Session
# Each takes a number, the reply's tokens, and whether to stream. For a session, that is whether to speak.
KINDS = {
    **{kind: partial(routes.chat, kind) for kind in ("text", "image", "audio", "speech", "json", "tools")},
    "invocations": partial(routes.chat, "text", route="/invocations"),
    "responses": routes.responses,
    "tokenize": routes.tokenize,
    "speak": routes.speak,
    "transcription": routes.transcription,
    "session": Session,
}
OVERHEAD_KINDS = ["text", "image", "text", "audio", "text", "speech"]
LOST_SECONDS = 300
MAX_GROWTH = 0.05
MAX_OVERHEAD = 0.10


@contextmanager
def own_server(compiled: str, log: IO[str]) -> Iterator[tuple[subprocess.Popen, dict]]:
    """Yields the process, and the settings of a client. The key keeps clients from any other server."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    key, url = secrets.token_hex(), f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "qwen25_omni_neuron", "serve", compiled, "--port", str(port)]
    process = subprocess.Popen(command, env={**os.environ, "QWEN25_OMNI_API_KEY": key}, stderr=log)
    try:
        yield process, {"base_url": url, "headers": {"Authorization": f"Bearer {key}"}}
    finally:
        process.terminate()
        try:
            print(f"The server exited with {process.wait(120)}. Its log is {log.name}.")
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


async def one_request(client: httpx.AsyncClient, number: int, case: Case, expected: Answer) -> str:
    chance, name = random.Random(number), f"load-{number}"
    try:
        async with asyncio.timeout(LOST_SECONDS):
            if number % 10 == 3:
                await case.spoil(client, name, chance)
                return "refused"
            if number % 10 == 7:
                with suppress(TimeoutError):  # it may still be in the queue
                    await asyncio.wait_for(case.abandon(client, name), chance.uniform(0.01, 5))
                return "abandoned"
            return "right" if (await case.ask(client, name)).agrees(expected) else "FAILED: wrong"
    except FaultError as fault:
        return f"FAILED: {fault}"
    except (httpx.TransportError, WebSocketException, OSError) as error:
        return f"FAILED: lost ({error!r})"


def resident_mib(process: subprocess.Popen) -> int:
    """Of the server and all its workers. Pages that they share count once for each."""
    server, total = psutil.Process(process.pid), 0
    for each in [server, *server.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):  # an abandoned request's worker
            total += each.memory_info().rss
    return total >> 20


async def ends_clean(client: httpx.AsyncClient) -> bool:
    """Whether the server is idle, and counted no failure of its own, even for a client that had left."""
    await asyncio.sleep(1)  # for the server to see the last client leave
    families = text_string_to_metric_families((await client.get("/metrics")).text)
    samples = [sample for family in families for sample in family.samples]
    values = {sample.name.removeprefix("qwen25_omni_"): sample.value for sample in samples}
    left = {name: values[name] for name in ("running_requests", "queue_length", "sessions")}
    statuses = Counter()
    for sample in samples:
        if (
            sample.name == "qwen25_omni_requests_total"
            and sample.labels["route"] != "/health"
            and sample.value
        ):
            statuses[sample.labels["status"]] += int(sample.value)
    print(f"At the end: {left}. The server counted the statuses {dict(statuses)}.")
    return not any(left.values()) and bool(statuses) and not any(each.startswith("5") for each in statuses)


async def load(
    client: httpx.AsyncClient, process: subprocess.Popen, omni: Omni, arguments: argparse.Namespace
) -> bool:
    plan = list(product(KINDS, [False, True] * 2))
    cases = [KINDS[kind](number, arguments.tokens or 6, flag) for number, (kind, flag) in enumerate(plan)]
    expected = [case.from_engine(omni) for case in cases]
    omni.close()
    assert not any(a.agrees(b) for a, b in combinations(expected, 2)), (
        "equal replies would hide a crossed one"
    )
    total, chance = arguments.requests or 1000, random.Random(0)
    order = [
        index for _ in range(0, total, len(cases)) for index in chance.sample(range(len(cases)), len(cases))
    ]
    todo, outcomes, by_kind, memory = enumerate(order[:total]), Counter(), defaultdict(Counter), []

    async def one_client() -> None:
        for number, index in todo:
            outcome = await one_request(client, number, cases[index], expected[index])
            outcomes[outcome] += 1
            by_kind[plan[index][0]][outcome] += 1
            if outcomes.total() % max(total // 10, 1) == 0 or outcomes.total() == total:
                memory.append(resident_mib(process))
                print(f"{outcomes.total()} done, {memory[-1]} MiB", flush=True)

    await until_ready(client, process)
    started = time.perf_counter()
    await asyncio.gather(*(one_client() for _ in range(arguments.clients)))
    for kind in KINDS:
        print(f"{kind}: {dict(by_kind[kind])}")
    print(f"{dict(outcomes)} in {time.perf_counter() - started:.0f} s")
    warm = memory[len(memory) // 4]
    growth = memory[-1] / warm - 1
    print(f"Memory: {warm} MiB after warm-up, and {memory[-1]} MiB at the end ({growth:+.1%}).")
    return await ends_clean(client) and not any("FAILED" in each for each in outcomes) and growth < MAX_GROWTH


async def overhead(
    client: httpx.AsyncClient, process: subprocess.Popen, omni: Omni, arguments: argparse.Namespace
) -> bool:
    """One request at a time, to each side in turn. None repeats, so neither side's caches help."""
    await until_ready(client, process)
    engine, server, warm_up, right = Counter(), Counter(), 2 * len(OVERHEAD_KINDS), True
    for number in range(warm_up + (arguments.requests or 48)):
        kind = OVERHEAD_KINDS[number // 2 % len(OVERHEAD_KINDS)]
        case = routes.chat(kind, number, arguments.tokens or 64, stream=number % 2 == 1)
        started = time.perf_counter()
        expected = case.from_engine(omni)
        between = time.perf_counter()
        got = await case.ask(client, f"overhead-{number}")
        ended = time.perf_counter()
        right &= got.agrees(expected)
        for name in (kind, "all") if number >= warm_up else ():
            engine[name] += between - started
            server[name] += ended - between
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
        tempfile.NamedTemporaryFile("w", prefix="server-load-", suffix=".log", delete=False) as log,
        own_server(arguments.compiled, log) as (process, settings),
        Omni.load(arguments.compiled, preload=True, progress=False) as omni,
    ):
        async with httpx.AsyncClient(**settings, limits=limits, timeout=None, trust_env=False) as client:
            return await (overhead if arguments.overhead else load)(client, process, omni, arguments)


if __name__ == "__main__":
    sys.exit(0 if asyncio.run(main()) else 1)
