"""The parent's side of a group of rank processes."""

import math
import os
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from qwen25_omni_neuron.backends.channel import Channel, encode, start_worker
from qwen25_omni_neuron.backends.protocol import GraphSpec
from qwen25_omni_neuron.errors import EngineError, OmniError
from qwen25_omni_neuron.progress import Advance, ignore

# The ranks have stalled once they neither answer nor work for this long. Work is never cut short.
CALL_SECONDS = 120.0
LOAD_SECONDS = 900.0
WORKING_SHARE = 0.02  # of one CPU. An idle rank uses far less.
QUIET_SECONDS = 0.5  # without a call, after which no request is taken to be running
EXIT_SECONDS = 30


class RankFailedError(Exception):
    """What a rank raised, as text. It is the cause of the `EngineError` that the caller gets."""


class RankGroup:
    """The rank processes. Each has two threads, and each thread has a channel.

    Graphs hold collectives, so all ranks must run them in one order: whatever runs a graph goes through
    `call` or `warm`, which take turns on one thread. `load` has the other, and holds up no call.
    """

    def __init__(
        self, backend: str, worker: str, size: int, environment: Mapping[str, str], *, on_host: bool
    ) -> None:
        """Starts the module `worker`. Ranks that compute `on_host` are known to work by their CPU time."""
        self._backend, self._on_host = backend, on_host
        self.scratch = Path(tempfile.mkdtemp(prefix="qwen25-omni-ranks-"))  # it goes with the ranks
        threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // size))}
        self.process, channels = start_worker(
            worker,
            2 * size,
            {**environment, **threads},
            [str(self.scratch)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,  # gloo prints there, and standard output is for results
        )
        self._graphs, self._loads = (threading.Lock(), channels[:size]), (threading.Lock(), channels[size:])
        self._end = weakref.finalize(self, _end, os.getpid(), self.process, self.scratch)
        self._stopped: EngineError | None = None
        self._calls_waiting: set[int] = set()  # the threads that are in `call`
        self._last_call = -math.inf  # when it ended
        for channel in channels:
            _limit_transfers(channel, CALL_SECONDS)
        self._request(self._graphs, "its start", None, LOAD_SECONDS)

    def call(self, spec: GraphSpec, bucket: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Runs a loaded graph, and returns rank 0's outputs."""
        spec.check_call(bucket, inputs)
        message = ("call", spec.component, inputs)
        self._calls_waiting.add(threading.get_ident())
        try:
            return self._request(self._graphs, f"{spec.component} {bucket}", message, CALL_SECONDS)[0]
        finally:
            self._last_call = time.monotonic()
            self._calls_waiting.remove(threading.get_ident())

    def warm(self, spec: GraphSpec, bucket: str, *arguments: object) -> tuple[Tensor, ...]:
        """Has the ranks run a bucket for the first time. Calls that it held up then get as long a turn."""
        started, message = time.monotonic(), ("warm", spec.component, spec.zeros(bucket), *arguments)
        outputs = self._request(self._graphs, f"{spec.component} {bucket}", message, LOAD_SECONDS)[0]
        ended = time.monotonic()
        while self._calls_waiting and self._last_call < ended:  # a lock promises no one the next turn
            time.sleep(QUIET_SECONDS / 10)
        while time.monotonic() < min(2 * ended - started, self._last_call + QUIET_SECONDS):
            time.sleep(QUIET_SECONDS / 10)
        return outputs

    def load(self, spec: GraphSpec, *arguments: object, advance: Advance = ignore) -> None:
        """Has the ranks load a component's weights."""
        message = ("load", spec, *arguments)
        self._request(self._loads, f"the load of {spec.component}", message, LOAD_SECONDS, advance)

    def ask(self, method: str) -> list[Any]:
        """Returns what a method that runs no graph gives on each rank, even while a graph is running."""
        return self._request(self._loads, "a load", (method,), LOAD_SECONDS)

    def problem(self) -> str | None:
        """Says so if the ranks have died with no request under way. A request would report it itself."""
        if (
            self.process.poll() is None
            or self._graphs[0].locked()
            or self._loads[0].locked()
            or self._stopped
        ):
            return None
        return f"A {self._backend} rank died while idle. It may have been killed for memory: see `dmesg`."

    def close(self) -> None:
        """Ends the processes. It is safe to call twice, and while a request is waiting."""
        self._stopped = self._stopped or EngineError("This model is closed. Load it again.", code="closed")
        self._end()

    def _request(
        self,
        lane: tuple[threading.Lock, list[Channel]],
        doing: str,
        message: tuple[object, ...] | None,
        patience: float,
        advance: Advance = ignore,
    ) -> list[Any]:
        """Has every rank do the same, and returns their results. A start needs no message."""
        encoded, (lock, channels) = encode(message), lane
        with lock:
            try:
                if self._stopped:
                    raise EOFError
                for channel in channels if message else []:
                    channel.send_encoded(encoded)
                results = self._collect(channels, patience, advance)
            except BaseException as error:
                stopped = self._stopped = self._stopped or self._explain(error, doing)
                self.close()  # the ranks are out of step now, and some may be waiting in a collective
                if isinstance(error, EOFError | OSError | RankFailedError):
                    raise EngineError(str(stopped), code=stopped.code) from error
                raise
        for result in results:
            if isinstance(result, OmniError):
                raise result
        return results

    def _collect(self, channels: list[Channel], patience: float, advance: Advance) -> list[Any]:
        pending: dict[Any, Channel] = {channel.connection: channel for channel in channels}
        results = dict.fromkeys(channels)
        while pending:
            for connection in self._wait(list(pending), patience):
                status, payload = pending[connection].receive()
                if status == "failed":
                    raise RankFailedError(payload)
                if status == "advance":
                    advance()
                else:
                    results[pending.pop(connection)] = payload
        return list(results.values())

    def _wait(self, connections: list[Any], patience: float) -> list[Any]:
        """Returns the connections that have a message. It waits for as long as the ranks are working."""
        before = None  # measured only after a long silence, so that a call pays nothing for it
        while not (ready := wait(connections, patience / 2)):
            used = self._cpu_seconds()
            if before is not None and abs(used - before) < WORKING_SHARE * patience / 2:
                raise TimeoutError
            before = used
        return ready

    def _cpu_seconds(self) -> float:
        """The CPU time that shows work. A rank may spin as it waits for its device, but a compiler counts."""
        total = 0.0
        for process in _descendants(self.process):
            with suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                total += times.children_user + times.children_system
                if self._on_host or process.ppid() != self.process.pid:
                    total += times.user + times.system
        return total

    def _explain(self, error: BaseException, doing: str) -> EngineError:
        what, cure = f"failed during {doing} ({error})", "Load the model again."
        if isinstance(error, TimeoutError | BlockingIOError):
            what = f"stalled during {doing}"
        elif isinstance(error, EOFError | OSError):
            what = f"died during {doing}, most often for want of memory"
            if self._on_host:
                cure = "Load the model again, or compile it with --dtype bfloat16."
        if not self._on_host:
            cure = "Run `qwen25-omni doctor`, and start again."
        return EngineError(f"A {self._backend} rank {what}. {cure}", code="rank_died")


def _limit_transfers(channel: Channel, seconds: float) -> None:
    """Makes a message that a stopped rank leaves half sent or half read raise `BlockingIOError`."""
    limit = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
    with socket.socket(fileno=os.dup(channel.connection.fileno())) as end:
        for direction in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            end.setsockopt(socket.SOL_SOCKET, direction, limit)


def _descendants(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process.pid).children(recursive=True)
    return []


def _end(parent: int, process: subprocess.Popen[bytes], scratch: Path) -> None:
    if os.getpid() != parent:
        return  # a forked child is exiting, and the ranks are not its own
    ranks, deadline = _descendants(process), time.monotonic() + EXIT_SECONDS
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    for rank in ranks:  # the next ranks cannot have a NeuronCore until the last thread on it has gone
        with suppress(psutil.NoSuchProcess):
            rank.kill()
            while time.monotonic() < deadline and (
                rank.status() != psutil.STATUS_ZOMBIE or rank.num_threads() > 1
            ):
                time.sleep(0.005)
    shutil.rmtree(scratch, ignore_errors=True)
