"""What `torch.compile` is given: a rank's module, as programs, with functional collectives."""

import hashlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

from qwen25_omni_neuron.backends.neuron_native.packing import packed
from qwen25_omni_neuron.backends.neuron_native.programs import Program, plan_of, state_of
from qwen25_omni_neuron.backends.protocol import GraphSpec
from qwen25_omni_neuron.backends.pytorch.rank import Function
from qwen25_omni_neuron.layers.collectives import Collectives


def captured(
    module: nn.Module,
    spec: GraphSpec,
    backend: str | Callable[..., Any] = "neuron",
    fence: Callable[[Function], None] = lambda _: None,
) -> Function:
    """Returns a loaded module's `forward`, compiled. Each bucket is traced at its first call.

    It takes a call's inputs on the host, and the constants on the device. `fence` is given each program that
    holds collectives, before its launch.
    """
    buckets = {tuple(each.shape for each in inputs): name for name, inputs in spec.buckets.items()}
    state = list(state_of(module).values())
    plans = cache(lambda bucket: plan_of(module, spec, bucket))
    compiled = cache(partial(_compiled, backend=backend))

    @torch.no_grad()
    def forward(*arguments: Tensor) -> tuple[Tensor, ...]:
        bucket = buckets[tuple(tensor.shape for tensor in arguments)]
        plan = plans(bucket)
        # The SDK takes its own copy at once. A blocking upload would also wait for the core.
        sent = [x.to(state[0].device, non_blocking=True) for x in packed(spec.buckets[bucket], arguments)]
        tensors = dict(zip(plan.given, (*state, *sent), strict=True))
        for launch in plan.launches:
            program = compiled(launch.program)
            if launch.program.has_collectives:
                fence(program)
            tensors.update(zip(launch.gives, program(*[tensors[each] for each in launch.takes]), strict=True))
            for each in launch.uses_up:
                del tensors[each]
        return tuple(tensors[each] for each in plan.returned)

    return forward


def _compiled(program: Program, backend: str | Callable[..., Any]) -> Function:
    scope: dict[str, Any] = {"torch": torch}
    # The compiler cache's key covers file names, so this one is the same wherever we are installed.
    exec(compile(program.source, "<region>", "exec"), scope)
    scope["compute"] = _as_operator(program, scope["compute"])
    options: dict[str, Any] = {"fallback_execution": False}
    return torch.compile(scope["launch"], backend=backend, fullgraph=True, dynamic=False, options=options)


def _as_operator(program: Program, compute: Callable[[list[Tensor]], list[Tensor]]) -> Any:
    """Hides `compute` in an operator, which opens only in the last of PyTorch's three passes over a function.

    The first two need only its results' shapes. The SDK gets the same ATen calls as it would otherwise.
    """
    # PyTorch's cache of traces knows an operator by its name alone.
    name = f"compute_{hashlib.sha256(program.source.encode()).hexdigest()[:32]}"
    if not hasattr(torch.ops.qwen25_omni, name):

        def shapes(tensors: list[Tensor]) -> list[Tensor]:
            return [tensors[0].new_empty(x.shape, dtype=x.dtype) for x in program.computed]

        def opened(mode: Any, _operator: Any, _types: Any, args: Any, _kwargs: Any) -> list[Tensor]:
            with mode:
                return compute(*args)

        torch.library.define(f"qwen25_omni::{name}", "(Tensor[] tensors) -> Tensor[]")
        torch.library.register_fake(f"qwen25_omni::{name}", shapes)
        torch.library.register_torch_dispatch(f"qwen25_omni::{name}", ProxyTorchDispatchMode, opened)
    return getattr(torch.ops.qwen25_omni, name).default


def functional_collectives(size: int, group: str) -> Collectives:
    """Collectives that compile, over the ranks of the process group of this name."""
    if size == 1:
        return Collectives()
    # The operators themselves, because their Python wrappers act differently in a dry run.
    c10d = torch.ops._c10d_functional

    def all_reduce(part: Tensor) -> Tensor:
        return c10d.wait_tensor(c10d.all_reduce(part.contiguous(), "sum", group))

    def all_gather(part: Tensor) -> Tensor:
        parts = c10d.wait_tensor(c10d.all_gather_into_tensor(part.contiguous(), size, group))
        return torch.cat(parts.chunk(size), -1)

    return Collectives(size, all_reduce, all_gather)
