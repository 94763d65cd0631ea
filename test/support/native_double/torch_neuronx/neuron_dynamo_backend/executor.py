"""Runs a compiled graph on the host's copy of the device's memory."""

import math
import re
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from torch_neuronx import cache, runtime
from torch_neuronx.bench import ordered, refusal
from torch_neuronx.device import on_device, on_host
from torch_neuronx.distributed import COLLECTIVES, exchange
from torch_neuronx.neuron_dynamo_backend.exceptions import NEFFExecutionError


@dataclass
class Neff:
    """What the double's compiler makes of a graph, and stores in its cache."""

    source: str  # of `forward`, in ATen calls
    constants: dict
    written: list  # the indexes of the inputs that it writes
    outputs: list  # shapes and dtypes
    groups: list  # the process groups of its collectives


class Executor:
    """A call returns even if it fails. Its outputs are then garbage, and the error comes later."""

    def __init__(self, key, neff):
        self.key, self.neff = key, neff
        scope = {"torch": torch, "inf": math.inf, "nan": math.nan, "device": lambda **_: torch.device("cpu")}
        source = re.sub(r"torch\.ops\.(_c10d_functional[\w.]+)", r"collectives['\1']", neff.source)
        scope["collectives"] = COLLECTIVES
        exec(source, scope)
        self.forward = partial(scope["forward"], SimpleNamespace(**neff.constants))

    def __call__(self, *inputs):
        runtime.require_device()
        self._check(inputs)
        if self.neff.groups:
            runtime.start_collectives(self.key)
        if not (runtime.compile_only() or runtime.has_failed):
            try:
                with runtime.stream:
                    outputs = self._run([on_host(tensor) for tensor in inputs])
                return [on_device(output.clone(memory_format=torch.contiguous_format)) for output in outputs]
            except Exception as error:
                runtime.fail_later(error)
        return [torch.empty(shape, dtype=dtype, device="neuron") for shape, dtype in self.neff.outputs]

    def _check(self, inputs):
        for index, tensor in enumerate(inputs):
            if tensor.device.type != "neuron":
                raise refusal(f"input {index} is on the {tensor.device}, and would be copied at each call")
            if not tensor.is_contiguous():
                raise refusal(f"input {index} is strided, and would be copied at each call")
            if tensor.dtype == torch.int64:
                raise refusal(f"input {index} is int64")
        storages = [tensor.untyped_storage().data_ptr() for tensor in inputs]
        for index in self.neff.written:
            if storages.count(storages[index]) > 1:
                raise refusal(f"input {index} is written, and shares storage with another")

    def _run(self, inputs):
        if cache.failures[self.key]:
            raise cache.failures[self.key]
        if ordered("out_of_memory"):
            raise RuntimeError("The device is out of memory")
        for group in self.neff.groups:
            keys = exchange(torch.tensor([int(self.key[:15], 16)]), group, torch.cat)
            if len(set(keys.tolist())) > 1:
                raise refusal("ranks call different graphs")
        try:
            return self.forward(*inputs)
        except (IndexError, RuntimeError) as error:
            if "out of" in str(error):
                raise refusal(f"an index out of range, which reads as zero: {error}") from error
            raise NEFFExecutionError(str(error)) from error
