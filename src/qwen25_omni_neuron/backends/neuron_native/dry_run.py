"""Records the ATen calls of a `forward` on `meta` tensors, which is far quicker than tracing it."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class Operation(NamedTuple):
    """One ATen call. Each tensor is identified by the `id` of its `meta` placeholder."""

    operator: Any
    args: Any
    kwargs: Any
    result: Any


def blank(tensor: Any) -> Tensor:
    """A new `meta` tensor of the same layout."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def ids_in(values: Any) -> list[int]:
    """The ids of the tensors among some arguments or results."""
    found: list[int] = []
    map_aggregate(values, lambda value: found.append(id(value)) if isinstance(value, Tensor) else None)
    return found


class OpRecorder(TorchDispatchMode):
    """Records ATen calls in pieces, one for each program. A repeat in a piece is dropped, to save tracing."""

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[dict[str, Operation]] = [{}]
        self._results: dict[str, Any] = {}  # working out a result's shape is the slow part

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.detach.default:
            return args[0]
        if func is aten.unbind.int:  # it would be traced as a slice and a squeeze for every part, used or not
            axis = args[1] if len(args) > 1 else 0
            parts = range(args[0].shape[axis])
            return [self.__torch_dispatch__(aten.select.int, types, (args[0], axis, at)) for at in parts]
        call = f"{func}{map_aggregate((args, kwargs), _layout)}"
        if call not in self._results:
            result = func(*args, **(kwargs or {}))
            self._results[call] = None if result is args[0] and not func._schema.is_mutable else result
        if self._results[call] is None:  # it does nothing, like a cast to the same dtype
            return args[0]
        # The same call has the same result, because no graph reads what it has written.
        piece, key = self.pieces[-1], f"{call}{ids_in((args, kwargs))}"
        if key not in piece:
            piece[key] = Operation(func, args, kwargs or {}, map_aggregate(self._results[call], blank))
        return piece[key].result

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
        self.pieces.append({})


def _layout(value: Any) -> Any:
    return (value.dtype, *value.shape, value.stride()) if isinstance(value, Tensor) else value
