"""What one call of a graph costs one rank, counted from its HLO."""

import math
from collections import Counter
from dataclasses import astuple, dataclass

from qwen25_omni_neuron.backends.lowering.hlo import VIEWS, Instruction, results
from qwen25_omni_neuron.backends.lowering.lowered import LoweredGraph

COLLECTIVES = {"all-reduce": "all_reduce", "all-gather": "all_gather"}


@dataclass(frozen=True)
class Traffic:
    """The bytes that a call must move. Activations are left out: the compiler decides where they live."""

    weights: int  # each counts once, however many steps of the call use it
    cache_read: int  # by all the steps
    cache_written: int
    inputs: int  # from the host
    outputs: int  # to the host

    @property
    def total(self) -> int:
        """All of these bytes together."""
        return sum(astuple(self))


def matmul_flops(graph: LoweredGraph) -> dict[str, int]:
    """Counts matmul operations by dtype, which sets the device's speed. A multiply-add counts as two."""
    flops: Counter[str] = Counter()
    for dot in graph.find("dot"):
        (left,) = graph.instructions[dot.operands[0]].results
        depth = math.prod(left.shape[axis] for axis in dot.numbers("lhs_contracting_dims"))
        flops[left.dtype] += 2 * dot.results[0].values * depth
    return dict(flops)


def collective_counts(graph: LoweredGraph) -> dict[str, int]:
    """Counts the all-reduces and the all-gathers."""
    return {name: len(graph.find(opcode)) for opcode, name in COLLECTIVES.items()}


def collective_bytes(graph: LoweredGraph) -> dict[str, int]:
    """Adds up the size of the results of each kind of collective."""
    return {
        name: sum(each.results[0].bytes for each in graph.find(opcode))
        for opcode, name in COLLECTIVES.items()
    }


def traffic(graph: LoweredGraph) -> Traffic:
    """Counts the bytes that one call moves."""
    read, written = _parameter_traffic(graph.instructions)
    sizes = {each.parameter_number: each.results[0].bytes for each in graph.find("parameter")}
    states = {graph.tensors[name] for name in graph.states}
    weights = {number for number in graph.tensors.values() if number >= 0} - states
    returned = results(graph.instructions)
    return Traffic(
        weights=sum(min(read[number], sizes[number]) for number in weights),
        cache_read=sum(read[number] for number in states),
        cache_written=sum(written[number] for number in states),
        inputs=sum(sizes[number] for number in graph.inputs if number >= 0),
        outputs=sum(array.bytes for array in returned[: len(returned) - len(graph.states)]),
    )


def _parameter_traffic(instructions: dict[str, Instruction]) -> tuple[Counter[int], Counter[int]]:
    """Bytes read from and written to each parameter. A gather or scatter touches only its own rows."""
    read: Counter[int] = Counter()
    written: Counter[int] = Counter()
    view_of: dict[str, int] = {}
    for each in list(instructions.values())[:-1]:  # returning a state moves nothing
        if each.opcode == "parameter":
            view_of[each.name] = each.parameter_number
        for position, operand in enumerate(each.operands):
            if operand not in view_of:
                continue
            number = view_of[operand]
            if each.opcode in VIEWS:
                view_of[each.name] = number
            elif each.opcode == "scatter" and position == 0:
                view_of[each.name] = number
                written[number] += instructions[each.operands[2]].results[0].bytes
            elif each.opcode == "gather" and position == 0:
                read[number] += each.results[0].bytes
            else:
                read[number] += instructions[operand].results[0].bytes
    return read, written
