"""The rank processes of the `cpu` back end: `python -m ...worker STORE DESCRIPTOR...`.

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
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qwen25_omni_neuron.backends.channel import Channel
from qwen25_omni_neuron.backends.cpu.loading import load_rank
from qwen25_omni_neuron.errors import OmniError
from qwen25_omni_neuron.layers.collectives import Collectives


def main() -> None:
    """Forks the ranks, and ends them all when one of them ends."""
    store, descriptors = Path(sys.argv[1]), [int(argument) for argument in sys.argv[2:]]
    if sys.platform == "linux":
        # With more ranks than cores, a woken thread would preempt the one that holds the lock it needs.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    size = len(descriptors) // 2  # first each rank's channel for calls, then each one's for loads
    for rank in range(size):
        if os.fork() == 0:
            threading.Thread(target=_end_with_parent, args=(store,), daemon=True).start()
            for other in set(descriptors) - set(descriptors[rank::size]):
                os.close(other)
            _until_exit(_run_rank, *map(Channel, descriptors[rank::size]), rank, size, store)
    for descriptor in descriptors:
        os.close(descriptor)
    os.wait()
    _end_all(store)


def _end_with_parent(store: Path) -> None:
    os.read(0, 1)  # the parent never writes, so this returns when it is gone
    _end_all(store)


def _end_all(store: Path) -> None:
    shutil.rmtree(store, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _until_exit(work: Callable[..., None], *arguments: Any) -> None:
    try:
        work(*arguments)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _run_rank(calls: Channel, loads: Channel, rank: int, size: int, store: Path) -> None:
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(store / "ranks"), size), rank=rank, world_size=size
    )
    collectives = Collectives(size, _all_reduce, _all_gather)
    modules: dict[str, nn.Module] = {}

    def advance() -> None:
        if rank == 0:
            loads.send(("advance", None))

    def load(component: str, arguments: Any) -> None:
        spec, weights = arguments
        modules[component] = load_rank(spec, weights, rank, collectives, advance)

    @torch.inference_mode()
    def call(component: str, inputs: Any) -> Any:
        outputs = modules[component](*inputs)
        return outputs if rank == 0 else None

    threading.Thread(target=_until_exit, args=(_serve, loads, load), daemon=True).start()
    _serve(calls, call)


def _serve(channel: Channel, answer: Callable[[str, Any], Any]) -> None:
    while True:
        message = channel.receive()
        try:
            channel.send(("done", answer(*message)))
        except OmniError as error:
            channel.send(("refused", error))
        except Exception as error:
            channel.send(("failed", f"{type(error).__name__}: {error}"))


def _all_reduce(tensor: Tensor) -> Tensor:
    """Through rank 0. gloo's ring takes many more hops, and adds in an order that depends on the shape."""
    tensor = tensor.contiguous()
    if dist.get_rank() == 0:
        others, part = range(1, dist.get_world_size()), torch.empty_like(tensor)
        for other in others:
            dist.recv(part, other)
            tensor += part
        for other in others:
            dist.send(tensor, other)
    else:
        dist.send(tensor, 0)
        dist.recv(tensor, 0)
    return tensor


def _all_gather(tensor: Tensor) -> Tensor:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return torch.cat(parts, -1)


if __name__ == "__main__":
    main()
