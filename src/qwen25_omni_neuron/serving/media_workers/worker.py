"""What runs inside each process of `MediaWorkers`."""

import gc
import io
import os
import pickle
import resource
import signal
import sys
import traceback
import wave
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil
import torch
from PIL import Image

from qwen25_omni_neuron.backends.pipe import encode
from qwen25_omni_neuron.errors import InputError, OmniError
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder, PromptRecipe

PRELOADED = ["qwen25_omni_neuron.serving.app"]  # it imports the module of every job
_LONGEST_ALARM = 10**8  # seconds; the timer takes no infinity


class Limits(NamedTuple):
    """What one job may take."""

    cpu_seconds: float
    wall_seconds: float
    memory: int  # bytes, beyond what the worker holds
    renewable: bool


_builder: PromptBuilder
_limits: Limits


class JobError(Exception):
    """A job raised something other than an `OmniError`. It holds that error's type and frames."""


class OutOfMemoryError(Exception):
    """A job ran out of memory. It holds the `ulimit` that left the job less than its allowance, or None."""


def start(recipe: PromptRecipe, reports: Connection) -> None:
    """Prepares a new worker, which computes on one thread. Reports None, or why it cannot start."""
    global _builder
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a Python handler cannot stop a hang in a C library
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    try:
        _builder = recipe.builder()
        _warm_up(_builder)
    except Exception as error:
        reports.send((str(error) if isinstance(error, OmniError) else f"{error!r}.")[:1000])
        os._exit(1)  # if this raised, pebble would print a traceback at every attempt
    gc.freeze()  # or the collector would copy every page that is shared with the other workers
    reports.send(None)


def run(job: bytes, limits: Limits) -> bytes:
    """Runs a pickled job, and returns its pickled result."""
    global _limits
    _limits, memory = limits, limits.memory
    usual, used = resource.getrlimit(resource.RLIMIT_DATA), psutil.Process().memory_info()
    needs = {"ulimit -d": (resource.RLIMIT_DATA, used.data), "ulimit -v": (resource.RLIMIT_AS, used.vms)}
    tighter = next((name for name, (kind, held) in needs.items() if _limit(kind) < held + memory), None)
    try:
        allowed = min(used.data + memory, _limit(resource.RLIMIT_DATA), sys.maxsize)
        resource.setrlimit(resource.RLIMIT_DATA, (int(allowed), usual[1]))
        _set_timers(limits.cpu_seconds, limits.wall_seconds)
        return encode(pickle.loads(job)(_builder))
    except BaseException as error:
        if _is_out_of_memory(error):
            raise OutOfMemoryError(tighter) from None
        if isinstance(error, OmniError):
            raise
        # The error itself may not pickle, and its message may quote a prompt.
        raise JobError(type(error).__name__, "".join(traceback.format_tb(error.__traceback__))) from None
    finally:
        _set_timers(0, 0)
        resource.setrlimit(resource.RLIMIT_DATA, usual)
        gc.collect()  # an idle worker keeps nothing of a request


def renew_time() -> None:
    """Restarts the running job's CPU and wall-clock timers. A long job calls this as it makes progress."""
    if _limits.renewable:
        _set_timers(_limits.cpu_seconds, _limits.wall_seconds)


def _set_timers(cpu_seconds: float, wall_seconds: float) -> None:
    """Sets the timers whose signals kill the worker, even inside a C library or after the server's death."""
    signal.setitimer(signal.ITIMER_PROF, min(cpu_seconds, _LONGEST_ALARM))
    signal.setitimer(signal.ITIMER_REAL, min(wall_seconds, _LONGEST_ALARM))


def _warm_up(builder: PromptBuilder) -> None:
    """Reads an image, a video and a clip, since the libraries load much of themselves on first use."""
    image, clip = io.BytesIO(), io.BytesIO()
    Image.new("RGB", (56, 56)).save(image, "JPEG")
    with wave.open(clip, "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(4000))
    sources = {"image": image.getvalue(), "video": [image.getvalue()] * 2, "audio": clip.getvalue()}
    for kind, source in sources.items():
        messages: Any = [{"role": "user", "content": [{"type": kind, kind: source}]}]
        with suppress(InputError):  # a very short context has no room for it
            encode(builder.build(messages))


def _limit(kind: int) -> float:
    limit = resource.getrlimit(kind)[0]
    return float("inf") if limit == resource.RLIM_INFINITY else limit


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Whether the error or any cause of it is a lack of memory. Readers wrap those as damaged files."""
    if error is None:
        return False
    from_torch = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return from_torch or isinstance(error, MemoryError) or _is_out_of_memory(error.__cause__)
