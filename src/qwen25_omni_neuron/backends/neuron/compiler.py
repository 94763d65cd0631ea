"""The compiler's flags, its workers, and what it leaves in its working folder."""

import os
import re
import shlex
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import CalledProcessError

import psutil

from qwen25_omni_neuron.backends.cpu.host import memory_bytes
from qwen25_omni_neuron.backends.protocol import BucketsFailedError, GraphSpec
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.progress import Advance
from qwen25_omni_neuron.tracebacks import RemoteError

WORKER_BYTES = 24 << 30  # an allowance: the compiler's real need has not been measured
NEFF, LOG = "*/graph.neff", "log-neuron-cc.txt"
REASON_LENGTH = 400
NARROWING_VARIABLES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")

# The flags of AWS's own Qwen2 model in NxDI, by name. NxD itself adds neither the target nor the LNC.
FLAGS = {
    "--target": " trn2",
    "--enable-saturate-infinity": "",
    "--enable-mixed-precision-accumulation": "",
    "--auto-cast": "=none",
    "--model-type": "=transformer",
    "-O": "1",
    "--tensorizer-options": (
        "='--enable-ccop-compute-overlap --cc-pipeline-tiling-factor=2 --vectorize-strided-dma'"
    ),
    "--internal-hlo2tensorizer-options": "='--verify-hlo=true'",
}


def flags(extra: str) -> str:
    """The default flags, less those that `extra` sets itself, and then `extra`."""
    ours = {"--lnc": f"={os.environ.get('NEURON_LOGICAL_NC_CONFIG', '2')}", **FLAGS}
    # NxD appends -O1 unless it sees the short spelling.
    extra = re.sub(r"(--optlevel|-O)[= ](\d)", r"-O\2", extra).replace("--logical-nc-config", "--lnc")
    taken = re.findall(r"(?<!\S)(-O|--[\w-]+)", extra.replace("--disable-", "--enable-"))
    return " ".join([*(name + value for name, value in ours.items() if name not in taken), extra]).strip()


def native_flags(extra: str) -> dict[str, str]:
    """The variables through which the native SDK takes flags. It has its own defaults, and its own level."""
    level = r"(?<!\S)(?:--optlevel|-O)[= ]?(\d)(?!\S)"
    return {
        "NEURON_CC_FLAGS": shlex.join(shlex.split(re.sub(level, "", extra))),  # it knows only single quotes
        "NEURON_COMPILER_OPT_LEVEL": "-O" + ["2", *re.findall(level, extra)][-1],
        "NEURON_LOGICAL_NC_CONFIG": os.environ.get("NEURON_LOGICAL_NC_CONFIG", "2"),
    }


def check_environment() -> None:
    """Refuses the variables with which the tracer would turn every float32 into bfloat16."""
    for name in NARROWING_VARIABLES:
        if os.environ.get(name, "") not in ("", "0"):
            message = f"{name} narrows values that must stay float32. Unset it, and compile again."
            raise InputError(message, code="invalid_option")


def workers(graphs: int) -> int:
    """How many graphs to compile at once, given this host's cores and free memory."""
    free = min(psutil.virtual_memory().available, memory_bytes())
    return max(1, min(graphs, os.cpu_count() or 1, free // WORKER_BYTES))


@contextmanager
def watching(spec: GraphSpec, workdir: Path, advance: Advance) -> Iterator[None]:
    """Advances as each graph's file appears. NxD compiles them all in one call that reports nothing."""
    done = threading.Event()

    def watch() -> None:
        seen, last_look = 0, False
        while not last_look:
            last_look = done.wait(1)
            for _ in range(seen, len(_buckets_with(NEFF, spec, workdir))):
                advance()
                seen += 1

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _buckets_with(pattern: str, spec: GraphSpec, workdir: Path) -> set[str]:
    """The buckets whose folder holds a match for `pattern`. NxD gives each graph the folder `BUCKET/TIME`."""
    return {bucket for bucket in spec.buckets if any(workdir.glob(f"**/{bucket}/{pattern}"))}


def failure(spec: GraphSpec, workdir: Path, error: BaseException, bucket: str = "") -> BucketsFailedError:
    """Explains a failed compile. Without `bucket`, it blames the graphs that were begun and not finished."""
    unfinished = _buckets_with("*", spec, workdir) - _buckets_with(NEFF, spec, workdir)
    failed = [bucket] if bucket else sorted(unfinished)
    logs = [log for name in failed for log in workdir.glob(f"{name}/*/{LOG}")]
    while error.__cause__:  # NxD wraps the reason twice
        error = error.__cause__
    reason = str(error).rstrip(".")
    if isinstance(error, CalledProcessError):  # its own message would quote the whole command line
        reason = f"neuronx-cc exited with status {error.returncode}"
    return _failed(spec, failed, reason, logs)


def native_failure(spec: GraphSpec, workdir: Path, error: BaseException, bucket: str) -> BucketsFailedError:
    """Explains a failed compile of the native SDK, whose error may quote all of the compiler's output."""
    logs = [workdir / f"{bucket}.txt"]
    logs[0].write_text("".join(traceback.format_exception(error)))
    logs += [log for log in workdir.rglob(LOG) if not log.with_name("module.neff").exists()]
    reason = error.__cause__ if isinstance(error.__cause__, RemoteError) else error
    return _failed(spec, [bucket], " ".join(str(reason).split())[:REASON_LENGTH].rstrip("."), logs)


def _failed(spec: GraphSpec, failed: list[str], reason: str, logs: list[Path]) -> BucketsFailedError:
    graphs = f"graph {', '.join(failed)}" if failed else "graphs"
    return BucketsFailedError(
        f"The {spec.component} {graphs} did not compile: {reason}."
        + (f" Its log is {', '.join(map(str, logs))}." if logs else ""),
        failed,
        logs,
    )
