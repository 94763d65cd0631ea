"""Runs a compiled graph on the host's copy of the device's memory."""

import torch
from torch.fx import Graph, GraphModule
from torch.fx.node import map_aggregate
from torch_neuronx import cache, runtime
from torch_neuronx.bench import ordered, refusal
from torch_neuronx.device import on_device, on_host
from torch_neuronx.distributed import COLLECTIVES, exchange
from torch_neuronx.neuron_dynamo_backend.exceptions import NEFFExecutionError


class Executor:
    """A call returns at once even if it fails. Its outputs are then garbage, and the error comes later."""

    _boxed_call = True

    def __init__(self, module, key, groups):
        self.key, self.groups = key, groups
        nodes = list(module.graph.nodes)
        written = {node.args[0] for node in nodes if node.target is torch.ops.aten.copy_.default}
        self.written = [index for index, node in enumerate(nodes) if node in written]  # inputs come first
        self.outputs = [(node.meta["val"].shape, node.meta["val"].dtype) for node in nodes[-1].args[0]]
        self.forward = _for_the_host(module).forward

    def __call__(self, inputs):
        runtime.require_device()
        self._check(inputs)
        if not runtime.compile_only():
            try:
                with runtime.stream:
                    outputs = self._run([on_host(tensor) for tensor in inputs])
                return [on_device(output.clone(memory_format=torch.contiguous_format)) for output in outputs]
            except Exception as error:
                runtime.fail_later(error)
        return [torch.empty(shape, dtype=dtype, device="neuron") for shape, dtype in self.outputs]

    def _check(self, inputs):
        for index, tensor in enumerate(inputs):
            if tensor.device.type != "neuron":
                raise refusal(f"input {index} is on the {tensor.device}, and would be copied at each call")
            if not tensor.is_contiguous():
                raise refusal(f"input {index} is strided, and would be copied at each call")
            if tensor.dtype == torch.int64:
                raise refusal(f"input {index} is int64")
        storages = [tensor.untyped_storage().data_ptr() for tensor in inputs]
        for index in self.written:
            if storages.count(storages[index]) > 1:
                raise refusal(f"input {index} is written, and shares storage with another")

    def _run(self, inputs):
        if cache.failures[self.key]:
            raise cache.failures[self.key]
        if ordered("out_of_memory"):
            raise RuntimeError("The device is out of memory")
        for group in self.groups:
            keys = exchange(torch.tensor([int(self.key[:15], 16)]), group, torch.cat)
            if len(set(keys.tolist())) > 1:
                raise refusal("ranks call different graphs")
        try:
            return self.forward(*inputs)
        except (IndexError, RuntimeError) as error:
            if "out of" in str(error):
                raise refusal(f"an index out of range, which reads as zero: {error}") from error
            raise NEFFExecutionError(str(error)) from error


def _for_the_host(module):
    def moved(value):
        return torch.device("cpu") if isinstance(value, torch.device) else value

    graph, constants = Graph(), {}
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        node.target = COLLECTIVES.get(node.target, node.target)
        node.kwargs = map_aggregate(node.kwargs, moved)
        if node.op == "get_attr":
            constant = getattr(module, node.target)
            constants[node.target] = constant if constant.is_cpu else on_host(constant)
    return GraphModule(constants, graph)
