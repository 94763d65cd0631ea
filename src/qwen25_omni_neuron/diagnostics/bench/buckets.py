"""Times one call of each graph, and sets it beside the time that is projected for it on a trn2."""

from collections.abc import Mapping
from statistics import median

import torch
from torch import Tensor

from qwen25_omni_neuron.backends.catalog import BACKENDS
from qwen25_omni_neuron.backends.protocol import Graph, GraphCall, TensorSpec
from qwen25_omni_neuron.compilation.recipes import graph_spec
from qwen25_omni_neuron.diagnostics.bench.machine import timed
from qwen25_omni_neuron.diagnostics.bench.plan import Bench
from qwen25_omni_neuron.diagnostics.bench.report import BenchReport, BucketTime
from qwen25_omni_neuron.diagnostics.lower.report import projected_seconds
from qwen25_omni_neuron.errors import OmniError

MOST_CALLS = 50
ENOUGH_SECONDS = 1.0


def measure_buckets(bench: Bench, report: BenchReport) -> None:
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
    if elsewhere := sorted({each.backend for each in report.buckets if not BACKENDS[each.backend].on_neuron}):
        report.notes.append(
            f"A graph that ran on {' or '.join(elsewhere)} says nothing about the projection, which is for a "
            "trn2. There, a decoder's time is also that of an empty cache."
        )


def _time_graphs(bench: Bench, name: str) -> dict[str, float]:
    with bench.model() as model:
        graph, seconds = model.runner(name).graph, {}
        spec = graph_spec(name, model.weights.source(name).config, model.settings)
        with bench.progress.task(f"Timing {name}", len(spec.buckets), "graphs") as advance:
            for bucket in spec.buckets:
                call = GraphCall(bucket, tuple(map(_example, spec.call_inputs(bucket))))
                seconds[bucket] = _call_seconds(graph, call)
                advance()
    return seconds


def _example(spec: TensorSpec) -> Tensor:
    """A dummy input: 0 for indexes, and 0.5 for floats, since zeros could be skipped as padding."""
    return torch.full(spec.shape, 0.5 if spec.dtype.is_floating_point else 0, dtype=spec.dtype)


def _call_seconds(graph: Graph, call: GraphCall) -> float:
    graph(call).result()  # warms up
    seconds: list[float] = []
    while len(seconds) < MOST_CALLS and sum(seconds) < ENOUGH_SECONDS:
        seconds.append(timed(lambda: graph(call).result())[1])
    return median(seconds)
