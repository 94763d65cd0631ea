"""A strict double of `torch.cuda`'s streams, events and graphs, which really computes, on the CPU.

As on a GPU, a capture records operations and runs none, and a replay reads and writes the memory that was
captured. Replays and copies are only queued, until someone waits for an event. Until then their results are
NaN, as are the outputs of a graph once another has used its memory pool.
"""

import threading
import weakref
from collections import deque
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from qwen25_omni_neuron.backends.cuda.rank import CudaRank
from support.gpu_double import PretendGpu, is_on_gpu

aten = torch.ops.aten
WAIT_FOR_THE_GPU = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal)
CROSS_TO_OR_FROM_THE_HOST = (Tensor.cpu, Tensor.tolist, Tensor.numpy, torch.tensor, torch.as_tensor)


class Gpu:
    """The device. A test may set its `failure`, which is raised late, by the next wait."""

    def __init__(self, memory):
        self.memory, self.used, self.failure = memory, 0, None
        self.queue, self.lock = deque(), threading.RLock()
        self.capturing = None  # the thread
        self.graphs = weakref.WeakSet()

    def drain(self, event=None):
        with self.lock, torch._C.DisableTorchFunction(), torch.no_grad():
            if self.failure:
                raise self.failure
            while self.queue and not (event and event.happened):
                self.queue.popleft()()


class _OnStream(PretendGpu):
    """Adds pinned memory, queued copies and the limit on memory."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, gpu = dict(kwargs or {}), self.gpu
        capturing = gpu.capturing is threading.current_thread()
        if capturing and func in CROSS_TO_OR_FROM_THE_HOST:
            raise RuntimeError(f"operation not permitted when stream is capturing: {func}")
        if func is torch.conv2d and args[0].dtype == torch.float32 and torch.backends.cudnn.allow_tf32:
            raise RuntimeError("cuDNN would round this float32 convolution to TF32")
        if kwargs.pop("pin_memory", False):
            pinned = _spoil(func(*args, **kwargs))
            pinned.untyped_storage().pinned = True
            return pinned
        if func is Tensor.copy_ and is_on_gpu(args[0]) != is_on_gpu(args[1]):
            on_host = args[is_on_gpu(args[0])]
            if capturing or not (kwargs.get("non_blocking") and hasattr(on_host.untyped_storage(), "pinned")):
                raise RuntimeError("this copy would make the host wait for the GPU")
            gpu.queue.append(partial(func, *args))
            return args[0]
        if not capturing and func is torch.nn.functional.linear:
            gpu.drain()  # eager work comes after what is queued
        result = super().__torch_function__(func, types, args, kwargs)
        if func is Tensor.to and is_on_gpu(result) != is_on_gpu(args[0]):
            if capturing:
                raise RuntimeError("operation not permitted when stream is capturing: a copy between devices")
            if gpu.used + result.nbytes > gpu.memory:
                raise torch.OutOfMemoryError("CUDA out of memory")
            gpu.used += result.nbytes
        return result


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.made = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.overloadpacket in WAIT_FOR_THE_GPU:
            raise RuntimeError(f"operation not permitted when stream is capturing: {func}")
        # A write is left undone, unless it is to the capture's own memory, whose values may become indexes.
        skipped = func._schema.is_mutable and id(_base(args[0])) not in self.made
        result = args[0] if skipped else func(*args, **kwargs)
        given = tree_map_only(Tensor, lambda x: _Made(id(x)) if id(x) in self.made else x, (args, kwargs))
        results = [] if func._schema.is_mutable else tree_leaves(result)
        self.made |= {id(each): each for each in results}
        self.steps.append((func, given, list(map(id, results))))
        return result


class _Made(int):
    """Stands for a tensor that an earlier step of a graph makes."""


class _Graph:
    def __init__(self, gpu):
        self.gpu, self.steps = gpu, None

    def replay(self):
        if self.steps is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture")
        self.gpu.queue.append(self._run)

    def outputs(self):
        return {key: tensor for key, kept in self.kept.items() if (tensor := kept()) is not None}

    def _run(self):
        for other in list(self.gpu.graphs):
            for output in other.outputs().values() if other.pool is self.pool else ():
                _spoil(output)
        made = {}
        for func, given, results in self.steps:
            args, kwargs = tree_map_only(_Made, made.__getitem__, given)
            made.update(zip(results, tree_leaves(func(*args, **kwargs)), strict=False))
        for key, output in self.outputs().items():
            output.copy_(made[key])


@contextmanager
def _capture(gpu, graph, pool=None, stream=None, capture_error_mode="global"):
    if capture_error_mode == "global":
        raise RuntimeError("any other thread's wait for the GPU would break this capture")
    if gpu.capturing:
        raise RuntimeError("operation not permitted when stream is capturing: a second capture")
    gpu.drain()
    gpu.capturing = threading.current_thread()
    try:
        with _Recorder() as recorder:
            yield
    finally:
        gpu.capturing = None
    graph.steps, graph.pool = recorder.steps, pool or object()
    kept = {key: weakref.ref(tensor) for key, tensor in recorder.made.items()}
    recorder.made.clear()  # what the caller still holds are the outputs
    graph.kept = {key: each for key, each in kept.items() if each() is not None}
    gpu.graphs.add(graph)


class _Event:
    def __init__(self, gpu, blocking=False):
        self.gpu, self.happened = gpu, True  # waiting for one that was never recorded returns at once

    def record(self, stream=None):
        if self.gpu.capturing:
            raise RuntimeError("work was queued on a stream that is capturing")
        self.happened = False
        self.gpu.queue.append(partial(setattr, self, "happened", True))

    def synchronize(self):
        self.gpu.drain(self)


def _base(tensor):
    return tensor if tensor._base is None else tensor._base


def _spoil(tensor):
    return tensor.fill_(torch.nan if tensor.is_floating_point() else -1)


@contextmanager
def installed_gpu(memory=80 * 10**9):
    """Within it, the machine has a GPU, which it yields."""
    gpu, load = Gpu(memory), CudaRank.load

    def load_onto_it(*arguments):
        with _OnStream(gpu):
            return load(*arguments)

    doubles = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda including_emulation: True,
        "get_device_properties": lambda _: SimpleNamespace(total_memory=gpu.memory),
        "get_device_name": lambda *_: "a double",
        "mem_get_info": lambda _: (gpu.memory - gpu.used, gpu.memory),
        "Stream": lambda device: object(),
        "stream": lambda _: _OnStream(gpu),
        "Event": partial(_Event, gpu),
        "graph_pool_handle": object,
        "CUDAGraph": partial(_Graph, gpu),
        "graph": partial(_capture, gpu),
    }
    with ExitStack() as patches:
        patches.enter_context(patch.multiple(torch.cuda, **doubles))
        patches.enter_context(patch.object(CudaRank, "load", load_onto_it))
        yield gpu
