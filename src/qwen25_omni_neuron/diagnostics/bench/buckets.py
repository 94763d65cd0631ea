"""Times one call of each graph, and sets it beside the time that is projected for it on a trn2."""

from collections.abc import Callable, Mapping
from functools import partial
from statistics import median

import torch
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import TensorSpec
from qwen25_omni_neuron.compilation.recipes import graph_spec
from qwen25_omni_neuron.diagnostics.bench.machine import timed
from qwen25_omni_neuron.diagnostics.bench.plan import Bench
from qwen25_omni_neuron.diagnostics.bench.report import BucketTime, Report
from qwen25_omni_neuron.diagnostics.lower.report import projected_seconds
from qwen25_omni_neuron.errors import OmniError

MOST_CALLS = 50
ENOUGH_SECONDS = 1.0


def measure_buckets(bench: Bench, report: Report) -> None:
    """Reports on every graph of the build. One component is loaded at a time."""
    with bench.model() as model:
        config, settings = model.config, model.settings
    projected: Mapping[tuple[str, str], tuple[float, float]] = {}
    try:
        projected = projected_seconds(config, settings, bench.progress)
    except OmniError as error:
        cure = "To compare, give `qwen25-omni lower` this build's settings, in an environment where it runs."
        report.notes.append(f"The graphs have no projection. {error} {cure}")
    for name in settings.components:
        report.buckets += [
            BucketTime(name, bucket, settings.backend_of(name), seconds, projected.get((name, bucket)))
            for bucket, seconds in _time_graphs(bench, name).items()
        ]
    report.notes.append(
        f"A graph's time is the median of up to {MOST_CALLS} calls, with the copies to and from it."
    )
    if any(each.backend == "cpu" for each in report.buckets):
        report.notes.append(
            "A graph that ran on cpu says nothing about the projection, which is for a trn2. "
            "There, a decoder's time is also that of an empty cache."
        )


def _time_graphs(bench: Bench, name: str) -> dict[str, float]:
    with bench.model() as model:
        graph, seconds = model.runner(name).graph, {}
        buckets = graph_spec(name, model.weights.source(name).config, model.settings).buckets
        with bench.progress.task(f"Timing {name}", len(buckets), "graphs") as advance:
            for bucket, inputs in buckets.items():
                seconds[bucket] = _call_seconds(partial(graph, bucket, *map(_example, inputs)))
                advance()
    return seconds


def _example(spec: TensorSpec) -> Tensor:
    """Zeros are valid as any index. As values, they could be taken for padding and skipped."""
    return torch.full(spec.shape, 0.5 if spec.dtype.is_floating_point else 0, dtype=spec.dtype)


def _call_seconds(call: Callable[[], object]) -> float:
    call()  # warms up
    seconds: list[float] = []
    while len(seconds) < MOST_CALLS and sum(seconds) < ENOUGH_SECONDS:
        seconds.append(timed(call)[1])
    return median(seconds)
