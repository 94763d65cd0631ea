"""Executes HLO as replicas with jax: `python -m support.hlo_worker DESCRIPTOR`."""

import re
import sys
from contextlib import suppress
from functools import cache

import jax
import numpy as np
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import _jax, xla_client

from qwen25_omni_neuron.backends.lowering.lowered import NEURON_GELU
from qwen25_omni_neuron.backends.pipe import Pipe

DEVICES = jax.devices()
SHARDING = NamedSharding(Mesh(np.array(DEVICES), ("rank",)), PartitionSpec())

# The hardware's GELU, as x * (1 + erf(x / sqrt(2))) / 2.
GELU_CALL = re.compile(rf"%(\w+) = stablehlo\.custom_call @{NEURON_GELU}\((%\w+)\).* -> (tensor<\w+>)")
GELU = r"""%root_\1 = stablehlo.constant dense<0.7071067811865476> : \3
%half_\1 = stablehlo.constant dense<0.5> : \3
%scaled_\1 = stablehlo.multiply \2, %root_\1 : \3
%erf_\1 = chlo.erf %scaled_\1 : \3 -> \3
%halved_\1 = stablehlo.multiply \2, %half_\1 : \3
%product_\1 = stablehlo.multiply %halved_\1, %erf_\1 : \3
%\1 = stablehlo.add %halved_\1, %product_\1 : \3"""


@cache
def executable(proto):
    options = xla_client.CompileOptions()
    options.num_replicas = len(DEVICES)
    module = GELU_CALL.sub(GELU, _jax.mlir.xla_computation_to_mlir_module(xla_client.XlaComputation(proto)))
    return DEVICES[0].client.compile_and_load(module, xla_client.DeviceList(tuple(DEVICES)), options)


def to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(jax.numpy.bfloat16)
    return tensor.numpy()


def to_torch(array):
    if array.dtype == jax.numpy.bfloat16:
        return torch.from_numpy(np.array(array).view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.array(array))


def joined(arrays):
    return jax.make_array_from_single_device_arrays(arrays[0].shape, SHARDING, arrays)


def on_devices(ranks):
    return joined(
        [jax.device_put(to_numpy(each), device) for each, device in zip(ranks, DEVICES, strict=True)]
    )


class Model:
    """One component. Its weights and state stay on the devices between calls."""

    def __init__(self, graphs, shards):
        self.graphs = graphs
        self.tensors = {name: on_devices([shard[name] for shard in shards]) for name in shards[0]}

    def call(self, bucket, inputs):
        """The outputs, by [output][rank]."""
        graph = self.graphs[bucket]
        shared = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
        parameters = {number: on_devices([tensor] * len(DEVICES)) for number, tensor in shared.items()}
        parameters |= {number: self.tensors[name] for name, number in graph.tensors.items()}
        ordered = [parameters[number] for number in range(len(parameters))]
        results = executable(graph.proto).execute_sharded(ordered).disassemble_into_single_device_arrays()
        count = len(results) - len(graph.states)
        self.tensors.update(zip(graph.states, map(joined, results[count:]), strict=True))
        return [list(map(to_torch, ranks)) for ranks in results[:count]]


if __name__ == "__main__":
    channel, models = Pipe(int(sys.argv[1])), {}
    with suppress(EOFError, ConnectionError):
        while True:
            action, key, *arguments = channel.receive()
            if action == "load":
                models[key] = Model(*arguments)
            channel.send(models[key].call(*arguments) if action == "call" else None)
