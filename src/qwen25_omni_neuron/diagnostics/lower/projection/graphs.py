"""What the projection needs to know of a graph, read from its HLO."""

from collections import Counter
from dataclasses import dataclass
from statistics import mode

from qwen25_omni_neuron.backends.lowering import cost
from qwen25_omni_neuron.backends.lowering.hlo import VIEWS, Array, Instruction, results
from qwen25_omni_neuron.backends.lowering.lowered import LoweredGraph
from qwen25_omni_neuron.diagnostics.lower.projection.costs import NARROW_WIDTH, Workload
from qwen25_omni_neuron.diagnostics.lower.projection.overheads import Launches

GraphName = tuple[str, str]  # component, bucket
MATMULS_IN_A_LAYER = 4  # with weights: into attention and out of it, and into the MLP and out of it


@dataclass(frozen=True)
class GraphSummary:
    """The work of one call, what it returns, and how it is launched."""

    work: Workload
    outputs: tuple[Array, ...]
    native: Launches | None = None  # on `neuron`, a call is one launch, which the fit covers


def summarize(graph: LoweredGraph, native: Launches | None) -> GraphSummary:
    """Counts one call. A graph that runs its network several times reads the weights each time."""
    traffic, flops = cost.traffic(graph), cost.matmul_flops(graph)
    uses = Counter(_weights_read(graph))
    passes, width = mode(uses.values()), mode(size for weight in uses for size in weight.results[0].shape)
    float32 = flops.pop("f32", 0)
    narrow, wide = (sum(flops.values()), 0) if width <= NARROW_WIDTH else (0, sum(flops.values()))
    work = Workload(
        bytes=passes * traffic.weights + traffic.cache_read + traffic.cache_written,
        layers=passes * (len(uses) // MATMULS_IN_A_LAYER),
        wide_flops=wide,
        narrow_flops=narrow,
        float32_flops=float32,
        collectives=sum(cost.collective_counts(graph).values()),
        collective_bytes=sum(cost.collective_bytes(graph).values()),
        uploaded=traffic.inputs,
        downloaded=traffic.outputs,
    )
    returned = results(graph.instructions)
    return GraphSummary(work, returned[: len(returned) - len(graph.states)], native)


def _weights_read(graph: LoweredGraph) -> list[Instruction]:
    """The parameter that each matmul with a weight reads."""
    numbers = {number for name, number in graph.tensors.items() if name not in graph.states}
    view_of = {each.name: each for each in graph.find("parameter") if each.parameter_number in numbers}
    for each in graph.instructions.values():
        if each.opcode in VIEWS and each.operands[0] in view_of:
            view_of[each.name] = view_of[each.operands[0]]
    return [view_of[name] for dot in graph.find("dot") for name in dot.operands if name in view_of]
