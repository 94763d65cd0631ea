"""The compiler's flags, its workers, and what it leaves in its working folder."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from qwen25_omni_neuron.backends.cpu.host import memory_bytes
from qwen25_omni_neuron.backends.protocol import GraphSpec
from qwen25_omni_neuron.errors import CompiledModelError
from qwen25_omni_neuron.progress import Advance

WORKER_BYTES = 24 << 30  # an allowance: the compiler's real need has not been measured


def flags(bucket: str, extra: str) -> str:
    """Ours, less those that `extra` sets itself. NxD adds neither the target nor the LNC."""
    lnc, level = os.environ.get("NEURON_LOGICAL_NC_CONFIG", "2"), "2" if bucket.startswith("decode") else "1"
    ours = {"--target": "=trn2", "--lnc": f"={lnc}", "--auto-cast": "=none", "--model-type": "=transformer"}
    # NxD appends -O1 unless it sees the short spelling.
    extra = re.sub(r"(--optlevel|-O)[= ](\d)", r"-O\2", extra).replace("--logical-nc-config", "--lnc")
    taken = re.findall(r"(?<!\S)(-O|--[\w-]+)", extra)
    kept = [name + value for name, value in (ours | {"-O": level}).items() if name not in taken]
    return " ".join([*kept, extra]).strip()


def workers(graphs: int) -> int:
    free = min(psutil.virtual_memory().available, memory_bytes())
    return max(1, min(graphs, os.cpu_count() or 1, free // WORKER_BYTES))


@contextmanager
def watching(workdir: Path, advance: Advance) -> Iterator[None]:
    """NxD compiles all graphs in one call, so progress is read from the files that appear."""
    done = threading.Event()

    def watch() -> None:
        seen, last_look = 0, False
        while not last_look:
            last_look = done.wait(1)
            for _ in range(seen, len(_finished(workdir))):
                advance()
                seen += 1

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _finished(workdir: Path) -> set[str]:
    return {neff.parent.parent.name for neff in workdir.glob("*/*/graph.neff")}


def failure(spec: GraphSpec, workdir: Path, error: BaseException, bucket: str = "") -> CompiledModelError:
    """Without `bucket`, the graphs to blame are those that the compiler began and did not finish."""
    begun = {path.parent.name for path in workdir.glob("*/*")}
    failed = [bucket] if bucket else sorted(begun - _finished(workdir))
    logs = [str(log) for name in failed for log in workdir.glob(f"{name}/*/log-neuron-cc.txt")]
    while error.__cause__:  # NxD wraps the reason twice
        error = error.__cause__
    return CompiledModelError(
        f"The {spec.component} graph {', '.join(failed or spec.buckets)} did not compile: "
        f"{str(error).rstrip('.')}. "
        + (f"Its log is {', '.join(logs)}. " if logs else "")
        + f"Compile again with --place {spec.component}=cpu, or try other --buckets or --compiler-flags.",
        code="compiler_failed",
    )
