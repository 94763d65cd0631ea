"""Lowers every graph that a build would put on Trainium, and reports its cost and its faults."""

from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

from qwen25_omni_neuron.backends.lowering import cost
from qwen25_omni_neuron.backends.lowering.lowered import LoweredGraph, lower
from qwen25_omni_neuron.backends.lowering.violations import violations
from qwen25_omni_neuron.backends.protocol import GraphSpec
from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.compilation.catalog import graph_spec
from qwen25_omni_neuron.compilation.memory import CORE_BYTES, DeviceMemory, check_fits, device_memory
from qwen25_omni_neuron.components.settings import Settings, make_settings
from qwen25_omni_neuron.diagnostics.lower.projection.device import Work
from qwen25_omni_neuron.diagnostics.lower.projection.report import Projection, project
from qwen25_omni_neuron.errors import EngineError
from qwen25_omni_neuron.progress import Progress

_ROW = "{:<10}{:<20}{:>10}{:>12}{:>10}{:>9}{:>13}{:>12}"
_HEADINGS = (
    "component",
    "bucket",
    "GFLOPs",
    "weights MB",
    "cache MB",
    "host MB",
    "all-reduces",
    "violations",
)


@dataclass(frozen=True)
class GraphReport:
    """One call, on one rank."""

    component: str
    bucket: str
    flops: int
    flops_by_dtype: dict[str, int]
    bytes: int
    traffic: cost.Traffic
    collectives: dict[str, int]
    collective_bytes: dict[str, int]
    violations: list[str]

    @property
    def work(self) -> Work:
        wide = self.flops_by_dtype.get("f32", 0)
        counts, sizes = self.collectives.values(), self.collective_bytes.values()
        return Work(self.bytes, self.flops - wide, wide, sum(counts), sum(sizes))

    def row(self) -> str:
        moved = self.traffic
        sizes = (moved.weights, moved.cache_read + moved.cache_written, moved.inputs + moved.outputs)
        return _ROW.format(
            self.component,
            self.bucket,
            f"{self.flops / 1e9:.1f}",
            *(f"{size / 1e6:.1f}" for size in sizes),
            self.collectives["all_reduce"],
            len(self.violations),
        )


@dataclass(frozen=True)
class LoweringReport:
    config: ModelConfig
    settings: Settings
    graphs: list[GraphReport]
    memory: DeviceMemory
    projection: Projection

    @property
    def violations(self) -> list[str]:
        return [
            f"{graph.component} {graph.bucket}: {each}" for graph in self.graphs for each in graph.violations
        ]

    def check(self) -> None:
        """Raises an error if the build cannot fit on the device, or if a graph has a violation."""
        check_fits(self.config, self.settings)
        if self.violations:
            cure = "Fix the graph, or run its component on the host with --place."
            raise EngineError(f"{self.violations[0]} {cure}", code="graph_violation")

    def as_json(self) -> dict[str, Any]:
        sums = {
            name: getattr(self.memory, name) for name in ("weights", "kv_cache", "working", "total", "fits")
        }
        return {
            "settings": asdict(self.settings),
            "graphs": [asdict(graph) for graph in self.graphs],
            "memory": {**sums, "limit": CORE_BYTES, **asdict(self.memory)},
            "projection": self.projection.as_json(),
        }

    def __str__(self) -> str:
        return "\n".join(
            [
                _ROW.format(*_HEADINGS),
                *(graph.row() for graph in self.graphs),
                "",
                *self.violations,
                f"Graphs: {len(self.graphs)}. Violations: {len(self.violations)}. "
                f"Each row is one call on one core, at TP={self.settings.tensor_parallel_size}.",
                f"Memory: {self.memory}.",
                "",
                str(self.projection),
            ]
        )


def lower_model(model: str, revision: str | None = None, **settings: Any) -> LoweringReport:
    """Reports on a checkpoint folder or a hub name. A setting of None or "auto" gets Trainium's default."""
    config = open_checkpoint(model, revision, weights=False).config
    given = {name: value for name, value in settings.items() if value not in (None, "auto")}
    return lowering_report(config, make_settings(config, backend="neuron", **given), Progress())


def lowering_report(config: ModelConfig, settings: Settings, progress: Progress) -> LoweringReport:
    memory = device_memory(config, settings)
    specs = {name: graph_spec(name, config, settings) for name in memory.components}
    total, reports = sum(len(spec.buckets) for spec in specs.values()), []
    with (
        progress.task("Lowering", total, "graphs") as advance,
        closing(lower(list(specs.values()))) as graphs,
    ):
        for graph in graphs:
            reports.append(graph_report(specs[graph.component], graph))
            advance()
    works = {(each.component, each.bucket): each.work for each in reports}
    return LoweringReport(config, settings, reports, memory, project(works, config, settings))


def graph_report(spec: GraphSpec, graph: LoweredGraph) -> GraphReport:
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
        violations=violations(spec, graph),
    )
