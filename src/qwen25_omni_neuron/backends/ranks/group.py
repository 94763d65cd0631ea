"""The parent's side of a group of rank processes."""

import math
import os
import queue
import socket
import struct
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import torch

from qwen25_omni_neuron.backends.pipe import Pipe, encode, start_worker
from qwen25_omni_neuron.backends.protocol import CALLS_IN_FLIGHT, GraphCall, GraphSpec, Outputs, RankWeights
from qwen25_omni_neuron.backends.ranks.processes import cpu_seconds, end_ranks
from qwen25_omni_neuron.backends.ranks.shared_memory import SharedBuffer
from qwen25_omni_neuron.background import WorkQueue
from qwen25_omni_neuron.errors import EngineError
from qwen25_omni_neuron.progress import Advance, ignore
from qwen25_omni_neuron.tracebacks import RemoteError

# The ranks have stalled once they neither answer nor work for this long. Work is never cut short.
CALL_SECONDS = 120.0
LOAD_SECONDS = 900.0
WORKING_SHARE = 0.02  # of one CPU. An idle rank uses far less.
QUIET_SECONDS = 0.5  # without a call, after which no request is taken to be running

Result = TypeVar("Result")


class RankGroup:
    """The rank processes. Each has two threads, and each thread has a pipe.

    Graphs hold collectives, so all ranks must run them in one order: `submit` and `warm` both queue on one
    pipe. `load` has the other, and holds up no call. A call's tensors go through a lane, which is a pair
    of shared buffers, so the pipe only names the call.
    """

    def __init__(
        self, backend: str, worker: str, size: int, environment: Mapping[str, str], *, on_host: bool
    ) -> None:
        """Starts the module `worker`. With `on_host`, the ranks' own CPU time counts as progress."""
        self._backend, self._on_host = backend, on_host
        self._lanes = [(SharedBuffer(), SharedBuffer()) for _ in range(CALLS_IN_FLIGHT)]
        self._free_lanes = queue.SimpleQueue[int]()
        for lane in range(CALLS_IN_FLIGHT):
            self._free_lanes.put(lane)
        self.scratch = Path(tempfile.mkdtemp(prefix="qwen25-omni-ranks-"))  # it goes with the ranks
        threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // size))}
        self.process, pipes = start_worker(
            worker,
            2 * size,
            {**environment, **threads},
            [str(self.scratch)],
            [buffer.descriptor for lane in self._lanes for buffer in lane],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,  # gloo prints there, and standard output is for results
        )
        self._end = weakref.finalize(self, end_ranks, os.getpid(), self.process, self.scratch)
        self._graphs, self._loads = pipes[:size], pipes[size:]
        self._queuing, self._loading = threading.Lock(), threading.Lock()
        self._collector: WorkQueue | None = WorkQueue("qwen25-omni-ranks")
        self._awaited: set[str] = set()  # what the ranks are being waited for
        self._stopped: EngineError | None = None
        self._last_call = -math.inf  # when it ended
        for pipe in pipes:
            _limit_transfers(pipe, CALL_SECONDS)
        self._results(self._graphs, "its start", LOAD_SECONDS)

    def submit(self, spec: GraphSpec, call: GraphCall) -> Future[Outputs]:
        """Queues a call of a loaded graph. It waits only if `CALLS_IN_FLIGHT` others have yet to end."""
        spec.check_call(call)
        doing, lane = f"{spec.component} {call.bucket}", self._free_lanes.get()
        inputs, outputs = self._lanes[lane]

        def collect() -> Outputs:
            try:
                self._results(self._graphs, doing, CALL_SECONDS)
                return outputs.read(copy=True)
            finally:
                self._last_call = time.monotonic()
                self._free_lanes.put(lane)

        try:
            inputs.write(call.inputs)
            return self._queue(doing, ("call", lane, spec.component, call.bucket, call.rows), collect)
        except BaseException:
            self._free_lanes.put(lane)
            raise

    def warm(self, spec: GraphSpec, bucket: str, *arguments: object) -> Outputs:
        """Has the ranks run a bucket for the first time.

        If requests are running, it then waits for up to as long again, so that they get a turn.
        """
        started, doing = time.monotonic(), f"{spec.component} {bucket}"
        collect = partial(self._results, self._graphs, doing, LOAD_SECONDS)
        outputs = self._queue(doing, ("warm", spec.component, bucket, *arguments), collect).result()[0]
        ended = time.monotonic()
        if collector := self._collector:
            collector.drain()
        while time.monotonic() < min(2 * ended - started, self._last_call + QUIET_SECONDS):
            time.sleep(QUIET_SECONDS / 10)
        return outputs

    def load(self, spec: GraphSpec, weights: RankWeights, advance: Advance = ignore) -> None:
        """Has the ranks load a component's weights."""
        self._request(f"the load of {spec.component}", ("load", spec, weights), advance)

    def ask(self, method: str) -> list[Any]:
        """Returns each rank's result of `method`, even while a graph runs. The method must run no graph."""
        return self._request("a load", ("ask", method))

    def problem(self) -> str | None:
        """Says so if the ranks have died with no request under way. A request would report it itself."""
        if self.process.poll() is None or self._awaited or self._stopped:
            return None
        return f"A {self._backend} rank died while idle. It may have been killed for memory: see `dmesg`."

    def close(self) -> None:
        """Ends the processes. It is safe to call twice, and while a request is waiting."""
        self._stopped = self._stopped or EngineError("This model is closed. Load it again.", code="closed")
        self._collector = None  # its thread ends once it has failed the calls in flight
        self._end()

    def _queue(
        self, doing: str, message: tuple[object, ...], collect: Callable[[], Result]
    ) -> Future[Result]:
        """Sends the ranks a graph to run after those before it. `collect` is run in the same order."""
        encoded = encode(message)
        with self._queuing, self._in_step(doing):
            if (collector := self._collector) is None:
                raise EOFError
            with suppress(ConnectionError):  # an earlier call may be able to say why a rank has gone
                for pipe in self._graphs:
                    pipe.send_encoded(encoded)
            return collector.submit(collect)

    def _request(self, doing: str, message: tuple[object, ...], advance: Advance = ignore) -> list[Any]:
        """Has every rank do the same on its loading thread, and returns their results."""
        encoded = encode(message)
        with self._loading:
            with self._in_step(doing):
                for pipe in self._loads:
                    pipe.send_encoded(encoded)
            return self._results(self._loads, doing, LOAD_SECONDS, advance)

    def _results(
        self, pipes: list[Pipe], doing: str, patience: float, advance: Advance = ignore
    ) -> list[Any]:
        """Waits for each rank's next answer. A rank's refusal is raised, and leaves the group running."""
        self._awaited.add(doing)
        try:
            with self._in_step(doing):
                answers = self._collect(pipes, patience, advance)
        finally:
            self._awaited.discard(doing)
        for status, payload in answers:
            if status == "refused":
                refusal, cause = payload
                raise refusal from cause
        return [payload for _, payload in answers]

    @contextmanager
    def _in_step(self, doing: str) -> Iterator[None]:
        """Ends the ranks if the block fails. They are out of step then, and some may wait in a collective."""
        try:
            if self._stopped:
                raise EOFError
            yield
        except BaseException as error:
            stopped = self._stopped = self._stopped or self._explain(error, doing)
            self.close()
            if isinstance(error, EOFError | OSError | RemoteError):
                raise EngineError(str(stopped), code=stopped.code) from stopped.__cause__
            raise

    def _collect(self, pipes: list[Pipe], patience: float, advance: Advance) -> list[Any]:
        pending: dict[Any, Pipe] = {pipe.connection: pipe for pipe in pipes}
        answers = dict.fromkeys(pipes)
        while pending:
            for connection in self._wait(list(pending), patience):
                status, payload = pending[connection].receive()
                if status == "failed":
                    raise payload
                if status == "advance":
                    advance()
                else:
                    answers[pending.pop(connection)] = status, payload
        return list(answers.values())

    def _wait(self, connections: list[Any], patience: float) -> list[Any]:
        """Returns the connections that have a message. It waits for as long as the ranks are working."""
        before = None  # measured only after a long silence, so that a call pays nothing for it
        while not (ready := wait(connections, patience / 2)):
            # On a device only the compiler's CPU time counts as work, because an idle rank busy-waits.
            used = cpu_seconds(self.process, ranks_too=self._on_host)
            if before is not None and abs(used - before) < WORKING_SHARE * patience / 2:
                raise TimeoutError
            before = used
        return ready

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
        explained = EngineError(f"A {self._backend} rank {what}. {cure}", code="rank_died")
        explained.__cause__ = error if isinstance(error, RemoteError) else None
        return explained


def _limit_transfers(pipe: Pipe, seconds: float) -> None:
    """Makes a message that a stopped rank leaves half sent or half read raise `BlockingIOError`."""
    limit = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
    with socket.socket(fileno=os.dup(pipe.connection.fileno())) as end:
        for direction in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            end.setsockopt(socket.SOL_SOCKET, direction, limit)
