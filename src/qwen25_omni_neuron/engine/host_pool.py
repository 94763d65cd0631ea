"""Runs the host's calls on a pool of threads, each on its share of the cores."""

import math
import os
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import torch

from qwen25_omni_neuron.components.vocoder.threads import CoreShare
from qwen25_omni_neuron.engine.executor import Outcome
from qwen25_omni_neuron.engine.scheduler import ReadyCall

CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # versions 2 and 1


class Host(Protocol):
    """Runs calls beside the device, each on its share of the cores."""

    cores: int

    @property
    def running(self) -> list[ReadyCall]:
        """The calls that have started, and that `finished` has not yet returned."""

    def assign(self, shares: Mapping[ReadyCall, int]) -> None:
        """Gives each call so many cores. With none, a new call waits and a running one pauses."""

    def finished(self) -> list[Outcome]:
        """Returns each call that has ended, once."""

    def close(self) -> None:
        """Waits for the running calls, and drops their results."""


class HostPool(Host):
    """Runs the host's calls on threads. At most one runs for each core, and a lone call uses all cores."""

    def __init__(self, cores: int, on_done: Callable[[], None]) -> None:
        self.cores, self._on_done = cores, on_done
        # A paused call keeps its thread, so a limit on threads could leave an urgent call without one.
        self._threads = ThreadPoolExecutor(sys.maxsize, "qwen25-omni-host")
        self._started: dict[ReadyCall, tuple[CoreShare, Future[Outcome]]] = {}

    @property
    def running(self) -> list[ReadyCall]:
        return list(self._started)

    def assign(self, shares: Mapping[ReadyCall, int]) -> None:
        for call, threads in shares.items():
            if call in self._started:
                self._started[call][0].set(threads)
            elif threads:
                (share := CoreShare()).set(threads)
                future = self._threads.submit(_run_on_share, call, share)
                future.add_done_callback(lambda _: self._on_done())
                self._started[call] = share, future

    def finished(self) -> list[Outcome]:
        done = [call for call, (_, future) in self._started.items() if future.done()]
        return [self._started.pop(call)[1].result() for call in done]

    def close(self) -> None:
        self.assign(dict.fromkeys(self._started, 1))
        self._threads.shutdown()
        self._started.clear()


def _run_on_share(call: ReadyCall, share: CoreShare) -> Outcome:
    began = time.perf_counter()
    try:
        with share.applied():
            results = call.call.runner.run([call.call.item])
    except Exception as error:
        return Outcome([call], error, 0)
    return Outcome([call], results, time.perf_counter() - began)


def free_cores(drives_neuron: bool) -> int:
    """The cores for the host's calls: PyTorch's threads, within the CPU affinity and the container's quota.

    A Neuron device waits whenever the engine's thread does, so that thread keeps a core for itself.
    """
    cores = torch.get_num_threads()
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = (int(word) for name in names for word in (CGROUP / name).read_text().split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return max(1, cores - drives_neuron)
