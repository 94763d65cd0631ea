"""The `neuron` device, as PyTorch's PrivateUse1.

Its tensors lie in host memory, but PyTorch has no kernel for them. They can be allocated, viewed and copied.
"""

from functools import partial

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from torch_neuronx import runtime
from torch_neuronx.bench import ordered, refusal

aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_operators, _other_operators = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")


def register(module):
    _setup_privateuseone_for_python_backend("neuron", module)
    for view in (aten.as_strided, aten.view, aten._reshape_alias):  # these never touch the data
        _operators.impl(view.default, partial(view.default.redispatch, _CPU_KERNEL), "PrivateUse1")
    _operators.impl("empty.memory_format", _empty, "PrivateUse1")
    _operators.impl("empty_strided", _empty_strided, "PrivateUse1")
    _operators.impl("_copy_from", _copy, "PrivateUse1")
    _operators.impl("_local_scalar_dense", lambda tensor: tensor.cpu().item(), "PrivateUse1")
    # With a kernel of its own, PyTorch leaves it whole in a graph.
    _operators.impl("_fused_rms_norm", partial(_refuse, aten._fused_rms_norm), "PrivateUse1")
    _other_operators.fallback(_refuse, "PrivateUse1")


def on_device(tensor):
    """A device tensor that owns the memory of a host tensor."""
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device("neuron", 0), memory.nbytes()
    )
    storage.memory = memory
    result = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, result, storage, *layout)
    return result


def on_host(tensor):
    """A host tensor that shares the memory of a device tensor."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().memory, *layout)


def _empty(size, *, dtype=None, memory_format=None, **_):
    return _uninitialized(torch.empty(size, dtype=dtype, memory_format=memory_format, device="cpu"))


def _empty_strided(size, stride, *, dtype=None, **_):
    return _uninitialized(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))


def _uninitialized(tensor):
    runtime.require_device()
    tensor.untyped_storage().fill_(255)  # NaN, or -1
    return on_device(tensor)


def _copy(source, target, non_blocking=False):
    runtime.require_device()
    if source.dtype != target.dtype or source.shape != target.shape:
        raise refusal("eager arithmetic on the device: a copy that casts or broadcasts")
    if not all(tensor.is_cpu or tensor.is_contiguous() for tensor in (source, target)):
        raise refusal("eager arithmetic on the device: a strided copy")
    if target.is_cpu:
        if runtime.compile_only():
            raise refusal("reading the device in compile-only mode, where outputs are placeholders")
        runtime.drain()
    elif not non_blocking and ordered("warmed_up"):
        raise refusal("a blocking upload in a call, which waits for the device")
    (target if target.is_cpu else on_host(target)).copy_(source if source.is_cpu else on_host(source))
    return target


def _refuse(operator, *_, **__):
    raise refusal(f"eager arithmetic on the device: {operator}")
