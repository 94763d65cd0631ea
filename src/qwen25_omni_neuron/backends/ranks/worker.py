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
from typing import Any

import torch.distributed as dist

from qwen25_omni_neuron.backends.channel import Channel
from qwen25_omni_neuron.errors import OmniError


@dataclass(frozen=True)
class Place:
    """Where a rank stands in its group."""

    rank: int
    size: int
    scratch: Path
    loads: Channel

    def join(self, backend: str) -> None:
        """Starts the default process group, and returns once all ranks have."""
        store = dist.FileStore(str(self.scratch / "ranks"), self.size)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size)

    def advance(self) -> None:
        """Reports one step of a load. Rank 0 speaks for all."""
        if self.rank == 0:
            self.loads.send(("advance", None))


def fork_ranks(make_rank: Callable[[Place], object]) -> None:
    """Forks the ranks. Each makes an object, whose methods the parent then calls by name."""
    scratch, descriptors = Path(sys.argv[1]), [int(argument) for argument in sys.argv[2:]]
    size = len(descriptors) // 2  # first each rank's channel for graphs, then each one's for loads
    for rank in range(size):
        if os.fork() == 0:
            threading.Thread(target=_end_with_parent, args=(scratch,), daemon=True).start()
            for other in set(descriptors) - set(descriptors[rank::size]):
                os.close(other)
            graphs, loads = map(Channel, descriptors[rank::size])
            _until_exit(_run_rank, make_rank, Place(rank, size, scratch, loads), graphs)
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


def _run_rank(make_rank: Callable[[Place], object], place: Place, graphs: Channel) -> None:
    try:
        rank = make_rank(place)
    except Exception as error:
        graphs.send(_failure(error))
        graphs.receive()  # if this rank ended now, the parent might learn only that the others died
        return
    graphs.send(("done", None))
    threading.Thread(target=_until_exit, args=(_serve, place.loads, rank), daemon=True).start()
    _serve(graphs, rank)


def _serve(channel: Channel, rank: object) -> None:
    while True:
        method, *arguments = channel.receive()
        try:
            channel.send(("done", getattr(rank, method)(*arguments)))
        except OmniError as error:
            channel.send(("refused", error))
        except Exception as error:
            channel.send(_failure(error))


def _failure(error: Exception) -> tuple[str, str]:
    return "failed", f"{type(error).__name__}: {error}"
