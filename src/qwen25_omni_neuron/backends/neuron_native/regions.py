"""Cuts a module's `forward` into regions, so that layers that do the same work share one compiled graph.

A dry run on `meta` tensors records each ATen call, which is far quicker than tracing it. The record is cut
between layers, and each piece is written out as a function of plain tensors, weights included.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from qwen25_omni_neuron.backends.pytorch.rank import Function

Piece = list[tuple[Any, Any, Any, Any]]  # each call's operator, arguments, keyword arguments and result


def in_regions(
    module: nn.Module, examples: Sequence[Tensor], layers: int | None, compiled: Callable[[str], Function]
) -> Function:
    """Returns `module` for inputs like `examples`, as regions of at most so many `layers`, or as one.

    `compiled` is given the source of each region, a function named `region`. Equal work has equal source.
    """
    state = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    recorder = _Recorder()
    with torch.inference_mode(), recorder.cutting(module, layers):
        blanks = [_blank(tensor) for tensor in (*state.values(), *examples)]
        with recorder:
            blank_state = dict(zip(state, blanks, strict=False))
            results = torch.func.functional_call(module, blank_state, tuple(blanks[len(state) :]))

    # From here on, a tensor goes by the id of the blank that stood for it.
    given, returned = list(map(id, blanks)), list(map(id, results))
    launches, needed = [], set(returned)
    for piece in reversed(recorder.pieces):
        source, takes, gives = _written_out(piece, needed)
        launches.append((compiled(source), takes, gives, set(takes) - needed))
        needed.update(takes)

    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        tensors = dict(zip(given, (*state.values(), *inputs), strict=True))
        for region, takes, gives, used_up in reversed(launches):
            tensors.update(zip(gives, region(*[tensors[each] for each in takes]), strict=True))
            for each in used_up:
                del tensors[each]
        return tuple(tensors[each] for each in returned)

    return run


def _blank(tensor: Any) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _layout(value: Any) -> Any:
    return (value.dtype, *value.shape, value.stride()) if isinstance(value, Tensor) else value


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[Piece] = [[]]
        self._results: dict[str, Any] = {}  # working out a result's shape is the slow part

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = f"{func}{map_aggregate((args, kwargs), _layout)}"
        if call not in self._results:
            result = func(*args, **(kwargs or {}))
            self._results[call] = None if result is args[0] and not func._schema.is_mutable else result
        if self._results[call] is None:  # it does nothing, like a cast to the same dtype
            return args[0]
        result = map_aggregate(self._results[call], _blank)
        self.pieces[-1].append((func, args, kwargs or {}, result))
        return result

    def cutting(self, module: nn.Module, layers: int | None) -> ExitStack:
        """Starts a new piece before the first layer, and after each of some equal groups of layers."""
        hooks = ExitStack()
        for stack in module.children():
            if layers and isinstance(stack, nn.ModuleList):
                group = max(size for size in range(1, layers + 1) if len(stack) % size == 0)
                hooks.enter_context(stack[0].register_forward_pre_hook(self._cut))
                for last in list(stack)[group - 1 :: group]:
                    hooks.enter_context(last.register_forward_hook(self._cut))
        return hooks

    def _cut(self, *_: Any) -> None:
        self.pieces.append([])


class _Name(str):
    __repr__ = str.__str__  # so that the `repr` of some arguments is their source


def _written_out(piece: Piece, needed: set[int]) -> tuple[str, list[int], list[int]]:
    """A piece's source, the tensors that it takes, and those that it gives to meet what is `needed`."""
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

    body = []
    for operator, args, kwargs, result in piece:
        call = f"torch.ops.{operator}(*{named(args, takes)}, **{named(kwargs, takes)})"
        body.append(f"{named(result, made)} = {call}")
    gives = [x for x in made if id(x) in needed]
    head = [
        f"def region({', '.join(names[id(x)] for x in takes)}):  # {[(x.dtype, *x.shape) for x in takes]}",
        f"device = {names[id(takes[0])]}.device",
    ]
    # What passes between launches is a dense tensor of its own, and indexes pass as int32.
    head += [f"{names[id(x)]} = {names[id(x)]}.long()" for x in takes if x.dtype == torch.int64]
    narrowed = (names[id(x)] + ".int()" * (x.dtype == torch.int64) for x in gives)
    tail = "return " + "".join(f"{x}.clone(memory_format=torch.contiguous_format), " for x in narrowed)
    return "\n    ".join([*head, *body, tail]), list(map(id, takes)), list(map(id, gives))
