"""Lowers every graph that a build would put on Trainium, and reports its cost and its faults."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

from qwen25_omni_neuron.backends.lowering import cost
from qwen25_omni_neuron.backends.lowering.lowered import LoweredGraph, lower
from qwen25_omni_neuron.backends.lowering.violations import violations
from qwen25_omni_neuron.backends.protocol import GraphSpec
from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.compilation.memory import DeviceMemory, check_fits, device_memory
from qwen25_omni_neuron.compilation.planning import settings_for_device
from qwen25_omni_neuron.compilation.recipes import graph_spec
from qwen25_omni_neuron.components.settings import Settings
from qwen25_omni_neuron.diagnostics.lower.projection.costs import Range
from qwen25_omni_neuron.diagnostics.lower.projection.graphs import GraphName, GraphSummary, summarize
from qwen25_omni_neuron.diagnostics.lower.projection.overheads import Launches, launches_of
from qwen25_omni_neuron.diagnostics.lower.projection.report import Projection, call_times, project
from qwen25_omni_neuron.diagnostics.table import table
from qwen25_omni_neuron.errors import EngineError
from qwen25_omni_neuron.progress import Progress

NATIVE = "neuron-native"
_HEADINGS = ("GFLOPs", "weights MB", "cache MB", "host MB", "all-reduces", "launches", "violations")
_MEMORY_SUMS = ("weights", "kv_cache", "working", "total", "fits")


@dataclass(frozen=True)
class GraphReport:
    """The cost of one call of a graph on one core, and the rules of the compiler that it breaks."""

    component: str
    bucket: str
    flops: int
    flops_by_dtype: dict[str, int]
    bytes: int
    traffic: cost.Traffic
    collectives: dict[str, int]
    collective_bytes: dict[str, int]
    launches: int
    fences: int  # when it follows a call of the same graph
    violations: list[str]

    def _cells(self) -> list[str]:
        moved = self.traffic
        sizes = (moved.weights, moved.cache_read + moved.cache_written, moved.inputs + moved.outputs)
        figures = [f"{each:.1f}" for each in (self.flops / 1e9, *(size / 1e6 for size in sizes))]
        counts = self.collectives["all_reduce"], self.launches, len(self.violations)
        return [f"{self.component:<10}{self.bucket}", *figures, *map(str, counts)]


@dataclass(frozen=True)
class LoweringReport:
    """What `lower` found: each graph, the memory that the build needs, and its projected speed."""

    config: ModelConfig
    settings: Settings
    graphs: list[GraphReport]
    programs: int  # that the compiler makes for them
    memory: DeviceMemory
    projection: Projection

    @property
    def violations(self) -> list[str]:
        """A sentence for each broken rule, led by its graph's name."""
        return [f"{each.component} {each.bucket}: {text}" for each in self.graphs for text in each.violations]

    def check(self) -> None:
        """Raises an error if the build cannot fit on the device, or if a graph has a violation."""
        check_fits(self.config, self.settings)
        if self.violations:
            cure = "Fix the graph, or run its component on the host with --place."
            raise EngineError(f"{self.violations[0]} {cure}", code="graph_violation")

    def as_json(self) -> dict[str, Any]:
        """The object that --json prints."""
        sums = {name: getattr(self.memory, name) for name in _MEMORY_SUMS}
        return {
            "settings": asdict(self.settings),
            "graphs": [asdict(graph) for graph in self.graphs],
            "programs": self.programs,
            "memory": {**sums, **asdict(self.memory)},
            "projection": self.projection.as_json(),
        }

    def __str__(self) -> str:
        graphs = table([["component bucket", *_HEADINGS], *map(GraphReport._cells, self.graphs)], str.rjust)
        summary = (
            f"Graphs: {len(self.graphs)}, as {self.programs} programs. Violations: {len(self.violations)}. "
            f"Each row is one call on one core, at TP={self.settings.tensor_parallel_size}.\n"
            f"Memory: {self.memory}. The KV cache holds {self.settings.kv_cache_tokens:,} tokens."
        )
        return "\n".join([graphs, "", *self.violations, summary, "", str(self.projection)])


def lower_model(model: str, revision: str | None = None, **settings: Any) -> LoweringReport:
    """Reports on a checkpoint folder or a hub name. A setting of None or "auto" gets Trainium's default."""
    checkpoint = open_checkpoint(model, revision, weights=False)
    given = {name: value for name, value in settings.items() if value not in (None, "auto")}
    progress = Progress()
    chosen = settings_for_device(checkpoint, {"backend": NATIVE, **given}, progress)
    return lowering_report(checkpoint.config, chosen, progress)


def lowering_report(config: ModelConfig, settings: Settings, progress: Progress) -> LoweringReport:
    """Lowers every graph of a build to HLO, the Neuron compiler's input, and checks and costs it."""
    memory = device_memory(config, settings)
    reports, summaries = lower_graphs(config, settings, memory.components, progress)
    programs = [each.native.programs if each.native else {name} for name, each in summaries.items()]
    count = len(set().union(*programs))
    return LoweringReport(config, settings, reports, count, memory, project(summaries, config, settings))


def projected_seconds(config: ModelConfig, settings: Settings, progress: Progress) -> dict[GraphName, Range]:
    """Projects one call of each graph on a trn2 chip: on `neuron-native`, unless the build uses `neuron`."""
    components = [name for name in settings.components if config.of(name)]
    calls = call_times(lower_graphs(config, settings, components, progress)[1], settings)
    return {name: Range(best.seconds, worst.seconds) for name, (best, worst) in calls.items()}


def lower_graphs(
    config: ModelConfig, settings: Settings, components: Iterable[str], progress: Progress
) -> tuple[list[GraphReport], dict[GraphName, GraphSummary]]:
    """Returns a report on each graph of these components, and what the projection needs of it."""
    specs = {name: graph_spec(name, config, settings) for name in components}
    total, reports, summaries = sum(len(spec.buckets) for spec in specs.values()), [], {}
    with (
        progress.task("Lowering", total, "graphs") as advance,
        closing(lower(list(specs.values()))) as graphs,
    ):
        launches = cache(
            lambda name: {} if settings.backend_of(name) == "neuron" else launches_of(specs[name])
        )
        for graph in graphs:
            native = launches(graph.component).get(graph.bucket)
            reports.append(_graph_report(specs[graph.component], graph, native))
            summaries[graph.component, graph.bucket] = summarize(graph, native)
            advance()
    return reports, summaries


def _graph_report(spec: GraphSpec, graph: LoweredGraph, native: Launches | None) -> GraphReport:
    flops, traffic = cost.matmul_flops(graph), cost.traffic(graph)
    return GraphReport(
        component=graph.component,
        bucket=graph.bucket,
        flops=sum(flops.values()),
        flops_by_dtype=flops,
        bytes=traffic.total,
        traffic=traffic,
        collectives=cost.collective_counts(graph),
        collective_bytes=cost.collective_bytes(graph),
        launches=native.launches if native else 1,
        fences=native.fences if native else 0,
        violations=violations(spec, graph),
    )
