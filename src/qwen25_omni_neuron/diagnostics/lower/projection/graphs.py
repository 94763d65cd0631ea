"""What the projection needs to know of a graph, read from its HLO."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import mode

from qwen25_omni_neuron.backends.lowering import cost
from qwen25_omni_neuron.backends.lowering.hlo import VIEWS, Array, Instruction, results
from qwen25_omni_neuron.backends.lowering.lowered import LoweredGraph
from qwen25_omni_neuron.diagnostics.lower.projection.costs import NARROW_WIDTH, Work

GraphName = tuple[str, str]  # component, bucket
MATMULS_IN_A_LAYER = 4  # with weights: into attention and out of it, and into the MLP and out of it


@dataclass(frozen=True)
class GraphSummary:
    """The work of one call, and what it returns."""

    work: Work
    outputs: tuple[Array, ...]


def summarize(graph: LoweredGraph, ranks: int) -> GraphSummary:
    """A graph that runs its network several times reads its weights and its cache each time."""
    traffic, flops = cost.traffic(graph), cost.matmul_flops(graph)
    uses = Counter(weight for _, weight in _reads(graph, graph.tensors.keys() - graph.states.keys(), "dot"))
    passes, width = mode(uses.values()), mode(size for weight in uses for size in weight.results[0].shape)
    gathered = sum(gather.results[0].bytes for gather, _ in _reads(graph, graph.states, "gather"))
    float32 = flops.pop("f32", 0)
    narrow, wide = (sum(flops.values()), 0) if width <= NARROW_WIDTH else (0, sum(flops.values()))
    work = Work(
        bytes=passes * traffic.weights + max(gathered, traffic.cache_read) + traffic.cache_written,
        layers=passes * (len(uses) // MATMULS_IN_A_LAYER),
        wide_flops=wide,
        narrow_flops=narrow,
        float32_flops=float32,
        collectives=sum(cost.collective_counts(graph).values()),
        collective_bytes=sum(cost.collective_bytes(graph).values()),
        host_bytes=ranks * traffic.inputs + traffic.outputs,
    )
    returned = results(graph.instructions)
    return GraphSummary(work, returned[: len(returned) - len(graph.states)])


def _reads(graph: LoweredGraph, names: Iterable[str], opcode: str) -> list[tuple[Instruction, Instruction]]:
    """Each instruction of this opcode that reads one of these tensors, with that tensor's parameter."""
    numbers = {graph.tensors[name] for name in names}
    view_of = {each.name: each for each in graph.find("parameter") if each.parameter_number in numbers}
    for each in graph.instructions.values():
        if each.opcode in VIEWS and each.operands[0] in view_of:
            view_of[each.name] = view_of[each.operands[0]]
    return [(each, view_of[name]) for each in graph.find(opcode) for name in each.operands if name in view_of]
