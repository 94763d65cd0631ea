"""A GPU for tests that have none."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from qwen25_omni_neuron.backends.cpu.backend import CpuBackend

GPU = torch.device("cuda", 0)


class GpuBackend(CpuBackend):
    """Says that it runs on a GPU, and runs on the CPU."""

    on_gpu = True


class PretendGpu(TorchFunctionMode):
    """On this thread, keeps tensors for `cuda` on the CPU, with a mark on their storage.

    As CUDA does, it refuses to mix them with the host's tensors, other than scalars and indexes.
    """

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func == Tensor.device.__get__ and is_on_gpu(args[0]):
            return GPU
        if func == Tensor.is_cpu.__get__ and is_on_gpu(args[0]):
            return False
        if func in (Tensor.to, Tensor.cpu):
            return _moved(args[0], *(args[1:] if func is Tensor.to else ["cpu"]), **kwargs)
        if func in (torch._C._nn._parse_to, torch._has_compatible_shallow_copy_type, Tensor.data.__set__):
            return func(*args, **kwargs)
        given = _tensors([args, kwargs])
        on_gpu = any(map(is_on_gpu, given))
        if on_gpu and func is Tensor.numpy:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        mixed = on_gpu and any(each.ndim and not is_on_gpu(each) for each in given)
        if mixed and not (func is Tensor.__getitem__ and is_on_gpu(args[0])):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
        if kwargs.get("device") is not None and (on_gpu := torch.device(kwargs["device"]).type == "cuda"):
            kwargs["device"] = "cpu"
        result = func(*args, **kwargs)
        if on_gpu:
            for each in _tensors(result):
                each.untyped_storage().on_gpu = True
        return result


def _moved(tensor, *args, copy=False, **kwargs):
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    to_gpu = device.type == "cuda" if device else is_on_gpu(tensor)
    moved = tensor.to("cpu" if to_gpu else device, dtype, copy=copy or to_gpu != is_on_gpu(tensor))
    moved.untyped_storage().on_gpu = to_gpu
    return moved


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def is_on_gpu(tensor):
    return not tensor.is_mkldnn and getattr(tensor.untyped_storage(), "on_gpu", False)
