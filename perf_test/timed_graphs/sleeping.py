"""Stand-ins for a device's graphs and for the vocoder, which take a given time and return zeros."""

import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qwen25_omni_neuron.backends.protocol import GraphSpec
from qwen25_omni_neuron.components.vocoder.runner import SAMPLE_RATE
from qwen25_omni_neuron.components.vocoder.threads import follow_share
from qwen25_omni_neuron.diagnostics.lower.projection.blank_model import _SilentVocoder
from qwen25_omni_neuron.layers.collectives import Collectives

OVERSLEEP_SECONDS = 1e-4  # about how late a sleeping thread wakes


class SleepingGraphs(nn.Module):
    """Sleeps for a bucket's time. Each process notes in `log` when each call began and was due to end."""

    last: object = None  # the graph that this process ran last

    def __init__(self, buckets: dict[Any, tuple[Any, list[Any]]], log: Path | None, _: object) -> None:
        super().__init__()
        self._buckets, self._log = buckets, log and os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._outputs: dict[Any, tuple[Tensor, ...]] = {}
        self.weight = nn.Parameter(torch.empty(1))  # a back end loads only modules that have one

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        began, shapes = time.perf_counter(), tuple(each.shape for each in inputs)
        (seconds, change), outputs = self._buckets[shapes]
        seconds, SleepingGraphs.last = seconds + change * (shapes != SleepingGraphs.last), shapes
        if shapes not in self._outputs:
            self._outputs[shapes] = tuple(torch.zeros(shape, dtype=dtype) for shape, dtype in outputs)
        if self._log:
            os.write(self._log, f"{os.getpid()} {began} {began + seconds}\n".encode())
            time.sleep(max(0, began + seconds - OVERSLEEP_SECONDS - time.perf_counter()))
        return self._outputs[shapes]


def sleeping(
    spec: GraphSpec, seconds: Mapping[str, tuple[float, float]], log: Path | None = None
) -> GraphSpec:
    """The same inputs and outputs, for the buckets in `seconds`. Without a log they return at once.

    Each has a call's time, and what a change from another graph adds.
    """
    ranks, buckets = spec.tensor_parallel_size, {}
    module = spec.build(Collectives(ranks, all_gather=lambda part: torch.cat([part] * ranks, -1)))
    for bucket, time_of_call in seconds.items():
        inputs = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in spec.buckets[bucket]]
        outputs = [(each.shape, each.dtype) for each in module(*inputs)]
        buckets[tuple(each.shape for each in inputs)] = time_of_call, outputs
    return replace(spec, module=partial(SleepingGraphs, buckets, log))


def blank_weights(_: object) -> Iterator[tuple[str, Tensor]]:
    """The weights of `SleepingGraphs`."""
    yield "weight", torch.zeros(1)


def busy_seconds(log: Path, since: float) -> float:
    """The time that one rank has spent in the calls that began after `since`."""
    calls = [tuple(map(float, line.split())) for line in log.read_text().splitlines()]
    return sum(ended - began for pid, began, ended in calls if pid == calls[0][0] and began >= since)


class SleepingVocoder(_SilentVocoder):
    """Sleeps for as long as the vocoder would take on its share of the host's cores."""

    def __init__(self, core_seconds: float, config: Any, *_: object) -> None:
        super().__init__(config)
        self._core_seconds = core_seconds  # for each second of sound

    def __call__(self, rows: Tensor, memory: Any, last: bool) -> Tensor:
        samples = super().__call__(rows, memory, last)
        follow_share()
        cores = torch.get_num_threads()
        time.sleep(samples.numel() / SAMPLE_RATE * self._core_seconds / cores)
        return samples
