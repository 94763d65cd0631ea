"""Runs `vllm bench serve` at batch sizes 1 and 4, on servers that it starts and stops, and prints one table.

python perf_test/vllm_bench.py MODEL [--compiled DIR] [-- flags for vLLM's server]

Each row has a new server on loopback. The prompts are random, about 900 tokens in and 90 out, with greedy
replies and two warm-ups: 16 one at a time, then 64 four at a time. vLLM is compiled for that batch size and
4,096 tokens. A failed request ends the run with exit code 1.

The table has output tokens a second, and the medians of the time to the first token (TTFT), for each later
token (TPOT), between chunks (ITL) and for the whole request.

With --compiled, `qwen25-omni serve` gets the same requests as vLLM, on /v1/completions with `ignore_eos`.

- `serve` can reuse the prompt that the warm-ups repeat, which favours it in one request of each row.
- `serve` keeps its build's TP degree, dtype and slots, even at batch size 1.
"""

import argparse
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

HOST = "127.0.0.1"
PROMPTS = {1: 16, 4: 64}  # by batch size
CONTEXT = 4096
STOP_SECONDS = 30
WORKLOAD = (
    "--backend vllm --endpoint /v1/completions "
    "--dataset-name random --random-input-len 900 --random-output-len 90 --random-range-ratio 0.03 "
    "--seed 0 --temperature 0 --repetition-penalty 1 --num-warmups 2 "
    "--percentile-metrics ttft,tpot,itl,e2el --save-result --save-detailed --disable-tqdm"
)
HEADINGS = ("server", "batch", "requests", "tokens out", "tokens/s", "TTFT", "TPOT", "ITL", "end to end")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a checkpoint folder or a hub name")
    parser.add_argument("--compiled", metavar="DIR", help="a build of MODEL, to measure `serve` too")
    parser.add_argument("--skip-vllm", action="store_true", help="measure only `serve`")
    parser.add_argument("--num-prompts", type=int, metavar="N", help="default: 16 at batch 1, 64 at batch 4")
    parser.add_argument("--vllm", default="vllm", metavar="PROGRAM", help="default: vllm, from PATH")
    parser.add_argument("--ready-seconds", type=float, default=3600, metavar="S", help="default: 3600")
    parser.add_argument("--out", type=Path, default="out/vllm-bench", metavar="DIR", help="for logs and JSON")
    words = sys.argv[1:]
    cut = words.index("--") if "--" in words else len(words)
    options = parser.parse_args(words[:cut], argparse.Namespace(server_flags=words[cut + 1 :]))
    if options.skip_vllm and not options.compiled:
        parser.error("--skip-vllm leaves nothing to measure. Add --compiled.")
    if options.compiled and not Path(options.compiled).is_dir():
        parser.error(f"{options.compiled} is not a folder. Make it with `qwen25-omni compile`.")
    if options.num_prompts is not None and options.num_prompts < max(PROMPTS):
        parser.error(f"--num-prompts must be at least {max(PROMPTS)}, to fill a batch.")
    if not (program := shutil.which(options.vllm)):
        parser.error(f"There is no program {options.vllm}. Install vLLM, or name it with --vllm.")
    options.vllm = Path(program).absolute()
    return options


def environment(options: argparse.Namespace) -> dict[str, str]:
    """One new key for the server and the client, so that a key in the shell cannot part them."""
    keys = ("QWEN25_OMNI_API_KEY", "VLLM_API_KEY", "OPENAI_API_KEY")
    return {
        **os.environ,
        **dict.fromkeys(keys, secrets.token_hex()),
        "PATH": os.pathsep.join([str(options.vllm.parent), *os.get_exec_path()]),
        "no_proxy": HOST,
        "VLLM_HOST_IP": HOST,  # or vLLM aims a socket at a public address to learn its own
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
    }


def server_command(options: argparse.Namespace, server: str, batch: int, port: int) -> list[Any]:
    if server == "serve":
        own = ["serve", options.compiled, "--served-model-name", options.model]
    else:
        sizes = ["--max-model-len", CONTEXT, "--max-num-seqs", batch]
        own = ["vllm", options.model, "--", *sizes, *options.server_flags]
    return [sys.executable, "-m", "qwen25_omni_neuron", *own, "--host", HOST, "--port", port]


def client_command(options: argparse.Namespace, batch: int, port: int, result: Path) -> list[Any]:
    return [
        *(options.vllm, "bench", "serve", "--model", options.model, "--host", HOST, "--port", port),
        *WORKLOAD.split(),
        *("--max-concurrency", batch, "--num-prompts", options.num_prompts or PROMPTS[batch]),
        *("--result-dir", result.parent, "--result-filename", result.name),
    ]


@contextmanager
def running(command: list[Any], env: dict[str, str], log: Path) -> Iterator[subprocess.Popen]:
    """In a process group of its own, so that its workers end with it and free the chip."""
    with log.open("w") as file:
        process = subprocess.Popen(
            list(map(str, command)), env=env, stdout=file, stderr=file, start_new_session=True
        )
    try:
        yield process
    finally:
        try:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def failure(problem: str, log: Path) -> SystemExit:
    ending = "\n".join(log.read_text(errors="replace").splitlines()[-10:])
    return SystemExit(f"Error: {problem}. The end of {log}:\n{ending}")


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def wait_until_ready(server: subprocess.Popen, port: int, seconds: float, log: Path) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + seconds
    while server.poll() is None:
        with suppress(OSError), direct.open(f"http://{HOST}:{port}/health", timeout=5):
            return
        if time.monotonic() > deadline:
            raise failure(f"the server was not ready in {seconds:g} s. Raise --ready-seconds", log)
        time.sleep(0.5)
    raise failure(f"the server exited with {server.returncode}", log)


def measure(options: argparse.Namespace, server: str, batch: int) -> dict[str, Any]:
    """Each run has a new server, so that none finds the prompts of the last in its cache."""
    saved, server_log, client_log = (
        options.out / f"{server}-{batch}{ending}" for ending in (".json", "-server.log", "-client.log")
    )
    saved.unlink(missing_ok=True)
    port, env = free_port(), environment(options)
    print(f"Starting {server} for batch {batch}. Its log is {server_log}.", file=sys.stderr)
    with running(server_command(options, server, batch, port), env, server_log) as process:
        wait_until_ready(process, port, options.ready_seconds, server_log)
        with running(client_command(options, batch, port, saved), env, client_log) as client:
            if client.wait():
                raise failure("`vllm bench serve` failed", client_log)
    result = json.loads(saved.read_text())
    if result["failed"]:  # the client exits with 0 even if all of them did
        reason = next(filter(None, result["errors"]), "no reason given").strip().splitlines()[-1]
        raise failure(f"{result['failed']} requests failed ({reason})", server_log)
    return result


def latencies(result: dict[str, Any]) -> list[list[float]]:
    """The samples of TTFT, TPOT, ITL and end-to-end time, in seconds."""
    per_token, between, whole = [], [], []
    for start, gaps, tokens in zip(result["ttfts"], result["itls"], result["output_lens"], strict=True):
        between += gaps
        whole.append(start + sum(gaps))
        if tokens > 1:
            per_token.append(sum(gaps) / (tokens - 1))
    return [result["ttfts"], per_token, between, whole]


def row(server: str, batch: int, result: dict[str, Any]) -> tuple[str, ...]:
    counts = (batch, result["completed"], result["total_output_tokens"])
    times = (f"{median(samples) * 1000:.1f}" if samples else "-" for samples in latencies(result))
    return (server, *map(str, counts), f"{result['output_throughput']:.1f}", *times)


def print_table(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(HEADINGS, *rows, strict=True)]
    for cells in (HEADINGS, *rows):
        print("  ".join(map(str.rjust, cells, widths)))
    print("Times are medians in milliseconds.")


def main() -> None:
    options = parse_arguments()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))  # unwinds through `running`
    options.out.mkdir(parents=True, exist_ok=True)
    servers = ([] if options.skip_vllm else ["vllm"]) + (["serve"] if options.compiled else [])
    rows = []
    try:
        for server in servers:
            for batch in PROMPTS:
                rows.append(row(server, batch, measure(options, server, batch)))
    finally:  # a late failure keeps what was measured
        if rows:
            print_table(rows)


if __name__ == "__main__":
    main()
