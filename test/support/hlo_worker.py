"""Executes HLO as replicas with jax: `python -m support.hlo_worker DESCRIPTOR`."""

import sys
from contextlib import suppress
from functools import cache

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import _jax, xla_client

from qwen25_omni_neuron.backends.channel import Channel

DEVICES = jax.devices()
SHARDING = NamedSharding(Mesh(np.array(DEVICES), ("rank",)), PartitionSpec())


@cache
def executable(proto):
    options = xla_client.CompileOptions()
    options.num_replicas = len(DEVICES)
    module = _jax.mlir.xla_computation_to_mlir_module(xla_client.XlaComputation(proto))
    return DEVICES[0].client.compile_and_load(module, xla_client.DeviceList(tuple(DEVICES)), options)


def on_devices(ranks):
    arrays = [jax.device_put(array, device) for array, device in zip(ranks, DEVICES, strict=True)]
    return jax.make_array_from_single_device_arrays(ranks[0].shape, SHARDING, arrays)


def execute(proto, parameters):
    """From arrays by [parameter][rank] to arrays by [result][rank]."""
    results = executable(proto).execute_sharded([on_devices(ranks) for ranks in parameters])
    return [[np.array(array) for array in ranks] for ranks in results.disassemble_into_single_device_arrays()]


if __name__ == "__main__":
    channel = Channel(int(sys.argv[1]))
    with suppress(EOFError, ConnectionError):
        while True:
            channel.send(execute(*channel.receive()))
