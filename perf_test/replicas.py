"""Measures two one-thread replicas against one, through `serve --replicas` on loopback.

python perf_test/replicas.py COMPILED [--seconds 12] [--tokens 32]

It also prints where the processor's time went. It exits 1 below the target.
"""

import argparse
import os
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil

TARGET = 1.7
CLIENTS = 8  # for each replica, so that its slots stay full
LOCAL = {"OMP_NUM_THREADS": "1", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def replica_ids(http: httpx.Client) -> set[int]:
    """The replicas' process ids, which end their metrics' labels."""
    with suppress(httpx.TransportError):
        return set(map(int, re.findall(r'replica="[^"]*:(\d+)"', http.get("/metrics").text)))
    return set()


@contextmanager
def serving(compiled: str, replicas: int) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["serve", compiled, "--replicas", str(replicas), "--port", str(port)]
    environment = {**os.environ, **LOCAL, "QWEN25_OMNI_API_KEY": ""}
    process = subprocess.Popen([sys.executable, "-m", "qwen25_omni_neuron", *command], env=environment)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600) as http:
            while len(replica_ids(http)) < replicas:
                if process.poll() is not None:
                    sys.exit("The server did not start.")
                time.sleep(0.5)
            yield http
    finally:
        process.terminate()
        process.wait()


def processor_seconds(engines: set[int]) -> Counter[str]:
    seconds: Counter[str] = Counter(client=time.process_time())
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            is_worker = any(parent.pid in engines for parent in child.parents())
            kind = "replicas" if child.pid in engines else "media workers" if is_worker else "ray"
            seconds[kind] += sum(child.cpu_times()[:2])
    return seconds


def load(http: httpx.Client, clients: int, seconds: float, tokens: int) -> float:
    """Tokens a second, from the first request to the last reply."""
    began = time.perf_counter()

    def client(number: int) -> int:
        body = {"messages": [{"role": "user", "content": f"Describe {number} ducks."}], "max_tokens": tokens}
        made = 0
        while time.perf_counter() < began + seconds:
            response = http.post("/v1/chat/completions", json=body).raise_for_status()
            made += response.json()["usage"]["completion_tokens"]
        return made

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(client, range(clients))) / (time.perf_counter() - began)


def measure(compiled: str, replicas: int, seconds: float, tokens: int) -> float:
    with serving(compiled, replicas) as http:
        engines = replica_ids(http)
        load(http, CLIENTS * replicas, 1, tokens)  # to warm up
        before, began = processor_seconds(engines), time.perf_counter()
        rate = load(http, CLIENTS * replicas, seconds, tokens)
        used, took = processor_seconds(engines) - before, time.perf_counter() - began
    cores = ", ".join(f"{name} {spent / took:.2f}" for name, spent in used.most_common())
    print(f"{replicas} replica(s): {rate:.1f} tokens/s. Cores in use: {cores}", flush=True)
    return rate


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("compiled")
    parser.add_argument("--seconds", type=float, default=12)
    parser.add_argument("--tokens", type=int, default=32)
    args = parser.parse_args()
    one, two = (measure(args.compiled, replicas, args.seconds, args.tokens) for replicas in (1, 2))
    print(f"Two give {two / one:.2f} times the throughput of one. The target is {TARGET}.")
    return two / one >= TARGET


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
