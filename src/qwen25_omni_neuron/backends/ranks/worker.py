"""The ranks' side of a `RankGroup`, for a module that is run as `python -m MODULE SCRATCH DESCRIPTOR...`.

One process imports PyTorch and forks the ranks, which is quicker and smaller than importing it in
each. It then only watches: when a rank or the parent ends, it ends them all.
"""

import os
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch.distributed as dist

from qwen25_omni_neuron.backends.pipe import Pipe
from qwen25_omni_neuron.backends.protocol import CALLS_IN_FLIGHT, GraphCall, GraphSpec, Outputs, RankWeights
from qwen25_omni_neuron.backends.pytorch.rank import Rank
from qwen25_omni_neuron.backends.ranks.barrier import Barrier
from qwen25_omni_neuron.backends.ranks.shared_memory import SharedBuffer
from qwen25_omni_neuron.errors import OmniError
from qwen25_omni_neuron.tracebacks import RemoteError


@dataclass(frozen=True)
class Place:
    """Where a rank stands in its group."""

    rank: int
    size: int
    scratch: Path
    barrier: Barrier

    def join(self, backend: str) -> dist.ProcessGroup:
        """Starts the default process group, and returns it once all ranks have."""
        store = dist.FileStore(str(self.scratch / "ranks"), self.size)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size)
        return cast(dist.ProcessGroup, dist.group.WORLD)


class _Server:
    """The methods that the parent calls by name."""

    def __init__(self, rank: Rank, buffers: list[SharedBuffer], loads: Pipe) -> None:
        self._rank, self._loads = rank, loads
        self._inputs, self._outputs = buffers[::2], buffers[1::2]
        self._components: dict[str, tuple[GraphSpec, Callable[[GraphCall], Outputs]]] = {}

    def load(self, spec: GraphSpec, weights: RankWeights) -> None:
        self._components[spec.component] = spec, self._rank.load(spec, weights, self._advance)

    def call(self, lane: int, component: str, bucket: str, rows: tuple[int, ...] | None) -> None:
        """Runs a call whose inputs are in a lane's buffer. Rank 0 leaves the outputs in its other one."""
        _, run = self._components[component]
        answers = self._rank.index == 0
        outputs = run(call := GraphCall(bucket, self._inputs[lane].read(copy=False), rows if answers else ()))
        if answers:
            self._outputs[lane].write(call.trimmed(outputs))

    def warm(self, component: str, bucket: str, *arguments: object) -> Outputs:
        """Runs a bucket on zeros. Only rank 0 returns its outputs."""
        spec, run = self._components[component]
        with self._rank.warming(*arguments):
            outputs = run(spec.zero_call(bucket))
        return outputs if self._rank.index == 0 else ()

    def ask(self, method: str) -> Any:
        return getattr(self._rank, method)()

    def _advance(self) -> None:
        if self._rank.index == 0:
            self._loads.send(("advance", None))


def fork_ranks(make_rank: Callable[[Place], Rank]) -> None:
    """Forks the ranks, each of which then serves the parent's requests."""
    scratch, descriptors = Path(sys.argv[1]), [int(argument) for argument in sys.argv[2:]]
    # Two buffers for each call in flight; then each rank's pipe for graphs; then each one's for loads.
    buffers = [SharedBuffer(descriptors.pop(0)) for _ in range(2 * CALLS_IN_FLIGHT)]
    size = len(descriptors) // 2
    barrier = Barrier(size)
    for rank in range(size):
        if os.fork() == 0:
            threading.Thread(target=_end_with_parent, args=(scratch,), daemon=True).start()
            for other in set(descriptors) - set(descriptors[rank::size]):
                os.close(other)
            graphs, loads = map(Pipe, descriptors[rank::size])
            _until_exit(_run_rank, make_rank, Place(rank, size, scratch, barrier), buffers, graphs, loads)
    for descriptor in descriptors:
        os.close(descriptor)
    os.wait()
    _end_all(scratch)


def _end_with_parent(scratch: Path) -> None:
    os.read(0, 1)  # the parent never writes, so this returns when it is gone
    _end_all(scratch)


def _end_all(scratch: Path) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _until_exit(work: Callable[..., None], *arguments: Any) -> None:
    try:
        work(*arguments)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _run_rank(
    make_rank: Callable[[Place], Rank],
    place: Place,
    buffers: list[SharedBuffer],
    graphs: Pipe,
    loads: Pipe,
) -> None:
    try:
        server = _Server(make_rank(place), buffers, loads)
    except Exception as error:
        graphs.send(("failed", RemoteError.of(error)))
        graphs.receive()  # if this rank ended now, the parent might learn only that the others died
        return
    graphs.send(("done", None))
    threading.Thread(target=_until_exit, args=(_serve, loads, server), daemon=True).start()
    _serve(graphs, server)


def _serve(pipe: Pipe, server: _Server) -> None:
    while True:
        method, *arguments = pipe.receive()
        try:
            pipe.send(("done", getattr(server, method)(*arguments)))
        except OmniError as error:
            pipe.send(("refused", (error, RemoteError.of(error))))
        except Exception as error:
            pipe.send(("failed", RemoteError.of(error)))
            # Wait to be killed: the others may be in this call's collective, and its next would pair with it.
            threading.Event().wait()
