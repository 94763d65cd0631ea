"""Writes a bucket out as the programs that one call launches: one, or one for each group of layers.

Each is the source of a function of plain tensors, weights included. Equal work has equal source, so groups
of layers that are alike share one compiled program.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from qwen25_omni_neuron.backends.neuron_native.dry_run import Operation, OpRecorder, blank, ids_in
from qwen25_omni_neuron.backends.neuron_native.packing import packed, unpacked
from qwen25_omni_neuron.backends.protocol import GraphSpec


@dataclass(frozen=True)
class Program:
    """The source of two functions: `compute`, and `launch`, which calls it and then writes the caches."""

    source: str
    has_collectives: bool = field(compare=False)
    computed: list[Tensor] = field(compare=False)  # a `meta` placeholder for each result of `compute`


@dataclass(frozen=True)
class Launch:
    """One run of a program. Tensors are given as ids, which are valid within one `LaunchPlan`."""

    program: Program
    takes: list[int]
    gives: list[int]
    uses_up: set[int]  # no later launch takes them


@dataclass(frozen=True)
class LaunchPlan:
    """What one call of a bucket launches."""

    given: list[int]  # the module's state, and then the `packed` arguments
    launches: list[Launch]
    returned: list[int]


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """The weights and the caches, in the order in which a `LaunchPlan` is given them."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def plan_of(module: nn.Module, spec: GraphSpec, bucket: str) -> LaunchPlan:
    """Plans a bucket from a dry run. It needs no device, and the module needs no weights."""
    specs, recorder = spec.buckets[bucket], OpRecorder()
    with torch.inference_mode(), recorder.cutting(module, spec.region_layers.get(bucket)):
        state = {name: blank(tensor) for name, tensor in state_of(module).items()}
        sent = packed(specs, [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in specs])
        given = [*state.values(), *sent]
        with recorder:
            results = torch.func.functional_call(module, state, unpacked(specs, sent))
    launches, needed = list[Launch](), set(ids_in(results))
    for piece in reversed(recorder.pieces):
        if operations := _live(list(piece.values()), needed):
            launches.insert(0, _written_out(operations, needed))
            needed.update(launches[0].takes)
    return LaunchPlan(ids_in(given), launches, ids_in(results))


def _live(operations: Sequence[Operation], needed: set[int]) -> list[Operation]:
    """Leaves out the calls that write nothing and whose results nothing needs."""
    needed, kept = set(needed), []
    for each in reversed(operations):
        if each.operator._schema.is_mutable or needed.intersection(ids_in(each.result)):
            kept.append(each)
            needed.update(ids_in((each.args, each.kwargs)))
    return kept[::-1]


class _Name(str):
    __repr__ = str.__str__  # so that the `repr` of some arguments is their source


def _written_out(operations: Sequence[Operation], needed: set[int]) -> Launch:
    """The launch that makes these calls, and gives those of their results that are `needed` later."""
    names: dict[int, _Name] = {}
    takes: list[Tensor] = []
    made: list[Tensor] = []

    def named(values: Any, new: list[Tensor]) -> Any:
        def name(value: Any) -> Any:
            if isinstance(value, Tensor) and id(value) not in names:
                names[id(value)] = _Name(f"x{len(names)}")
                new.append(value)
            return _Name("device") if isinstance(value, torch.device) else names.get(id(value), value)

        return map_aggregate(values, name)

    def source(each: Operation) -> str:
        return f"torch.ops.{each.operator}(*{named(each.args, takes)}, **{named(each.kwargs, takes)})"

    lines = [(each, source(each), named(each.result, made)) for each in operations]
    writes = [each for each in operations if each.operator._schema.is_mutable]
    gives, written = [x for x in made if id(x) in needed], set(ids_in([each.args for each in writes]))
    operands = [x for x in made if id(x) in written]
    # What passes between launches is a dense tensor of its own, and indexes pass as int32.
    widened = [f"{names[id(x)]} = {names[id(x)]}.long()" for x in takes if x.dtype == torch.int64]
    narrowed = [x.new_empty(x.shape, dtype=torch.int32 if x.dtype == torch.int64 else None) for x in gives]
    dense = [
        _Name(f"{names[id(x)]}.to({like.dtype}).clone(memory_format=torch.contiguous_format)")
        for x, like in zip(gives, narrowed, strict=True)
    ]
    parameters, results = named(takes, takes), [_Name(f"y{at}") for at in range(len(gives))]
    compute = [
        f"def compute(tensors):  # {[(x.dtype, *x.shape) for x in takes]}",
        f"{parameters} = tensors",
        "device = tensors[0].device",
        *widened,
        *(f"{result} = {call}" for each, call, result in lines if not each.operator._schema.is_mutable),
        f"return {[*dense, *named(operands, made)]}",
    ]
    launch = [
        f"def launch({', '.join(parameters)}):",
        f"{[*results, *named(operands, made)]} = compute({parameters})",
        *widened,
        *map(source, writes),
        f"return {results}",
    ]
    program = Program(
        source="\n".join("\n    ".join(function) for function in (compute, launch)),
        has_collectives=any(each.operator.namespace == "_c10d_functional" for each in operations),
        computed=[*narrowed, *operands],
    )
    return Launch(program, ids_in(takes), ids_in(gives), uses_up=set(ids_in(takes)) - needed)
