"""Traces graphs with torch-xla, as the Neuron SDK does: `python -m ...worker DESCRIPTOR`.

The SDK replaces F.gelu, which is imitated here, and argmax, argmin and topk, which `violations` refuses. Its
other replacements concern training, or operations that no graph has. That list comes from a public copy of an
older torch-neuronx, and from AWS's known issues for PyTorch 2.9.
"""

# ruff: noqa: E402
import sys
from contextlib import suppress
from typing import Any
from unittest.mock import patch

# torch-xla would start an installed SDK, and the graphs must be the same with and without one.
sys.modules["libneuronxla"] = None  # type: ignore[assignment]

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch_xla.core.xla_builder import create_placeholder_tensor
from torch_xla.experimental.stablehlo_custom_call import stablehlo_custom_call

from qwen25_omni_neuron.backends.lowering.lowered import NEURON_GELU, LoweredGraph
from qwen25_omni_neuron.backends.pipe import Pipe
from qwen25_omni_neuron.backends.protocol import GraphSpec, TensorSpec
from qwen25_omni_neuron.layers.collectives import Collectives

XLA = torch_xla._XLAC


def trace(spec: GraphSpec, bucket: str) -> LoweredGraph:
    """Runs one bucket on placeholder tensors, and returns the HLO that torch-xla recorded."""
    # A leftover token would pull the previous graph into this one.
    XLA._set_all_reduce_token(XLA._xla_get_default_device(), None)
    module = spec.build(_collectives(spec.tensor_parallel_size))
    placeholders = _fill_with_placeholders(module)
    inputs = [create_placeholder_tensor(tensor.shape, tensor.dtype) for tensor in spec.buckets[bucket]]
    versions = {name: tensor._version for name, tensor in placeholders.items()}
    with torch.no_grad(), patch("torch.nn.functional.gelu", _neuron_gelu), _SplitWatcher() as watcher:
        outputs = module(*inputs)
    states = {name: state for name, state in module.named_buffers() if state is not placeholders[name]}
    in_place = tuple(name for name, tensor in placeholders.items() if tensor._version != versions[name])
    results = [*outputs, *states.values()]

    context = XLA.lowering.LoweringContext(f"{spec.component}_{bucket}")
    context.build(results)
    input_ids = tuple(context.tensor_parameter_id(tensor) for tensor in inputs)
    tensor_ids = {name: context.tensor_parameter_id(tensor) for name, tensor in placeholders.items()}
    named = {*input_ids, *tensor_ids.values()}
    # A write in place hides which parameter a placeholder is, and reading a placeholder crashes.
    parameters = {} if in_place else context.device_parameter_id_tensor_mapping()
    return LoweredGraph(
        component=spec.component,
        bucket=bucket,
        proto=context.hlo(),
        text=XLA._get_xla_tensors_hlo(results),
        inputs=input_ids,
        tensors=tensor_ids,
        constants={number: tensor.cpu() for number, tensor in parameters.items() if number not in named},
        states={name: TensorSpec(tuple(state.shape), state.dtype) for name, state in states.items()},
        written_in_place=in_place,
        splits_by_list=watcher.splits_by_list,
    )


class _SplitWatcher(TorchFunctionMode):
    splits_by_list = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.__name__.removeprefix("unsafe_").startswith("split"):
            self.splits_by_list |= any(isinstance(each, list | tuple) for each in (*args, *kwargs.values()))
        return func(*args, **kwargs)


def _neuron_gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """What the SDK puts in the place of F.gelu. A module that bound the original earlier does not get it."""
    if approximate != "none":
        raise RuntimeError(
            f"Neuron's F.gelu may refuse approximate={approximate!r}: use layers.linear.activate"
        )
    return stablehlo_custom_call([x], NEURON_GELU, [x.shape], [x.dtype])


def _collectives(size: int) -> Collectives:
    if size == 1:
        return Collectives()
    groups = [list(range(size))]
    return Collectives(
        size,
        # As NxD makes them: the sum in place, and the gather along the first dimension.
        all_reduce=lambda x: xm.all_reduce(xm.REDUCE_SUM, [x], groups=groups)[0],
        all_gather=lambda x: xm.all_gather(x.transpose(0, -1), 0, groups, pin_layout=False).transpose(0, -1),
    )


def _fill_with_placeholders(module: nn.Module) -> dict[str, Tensor]:
    placeholders = {}
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        path, _, leaf = name.rpartition(".")
        owner = module.get_submodule(path)
        table = owner._parameters if leaf in owner._parameters else owner._buffers
        table[leaf] = placeholders[name] = create_placeholder_tensor(tuple(tensor.shape), tensor.dtype)
    return placeholders


if __name__ == "__main__":
    pipe = Pipe(int(sys.argv[1]))
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(trace(*pipe.receive()))
