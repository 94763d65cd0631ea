"""A `Graph` that executes rank 0's float32 HLO on every rank, as Trainium does."""

import os
from contextlib import contextmanager

import numpy as np
import torch

from qwen25_omni_neuron.backends.channel import start_worker
from qwen25_omni_neuron.backends.protocol import checked_weights
from qwen25_omni_neuron.checkpoint.sharding import Shard

RANKS = 4


@contextmanager
def replicas():
    """A channel to jax, which must be configured before its import and so has a process of its own."""
    environment = {
        **os.environ,
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_X64": "1",  # for int64 constants
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={RANKS}",
    }
    process, (channel,) = start_worker("support.hlo_worker", 1, environment)
    try:
        yield channel
    finally:
        channel.close()
        process.kill()
        process.wait()


class HloGraph:
    def __init__(self, channel, spec, lowered, weights):
        self.channel, self.spec, self.called = channel, spec, set()
        self.lowered = {graph.bucket: graph for graph in lowered if graph.component == spec.component}
        module = spec.build()
        shards = [dict(checked_weights(module, weights(Shard(rank, RANKS)))) for rank in range(RANKS)]
        self.tensors = {name: [shard[name].numpy() for shard in shards] for name in shards[0]}
        for name, state in module.named_buffers():
            self.tensors[name] = [np.zeros(state.shape, np.float32)] * RANKS

    def __call__(self, bucket, *inputs):
        self.spec.check_call(bucket, inputs)
        self.called.add(bucket)
        graph = self.lowered[bucket]
        shared = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
        parameters = {number: [tensor.numpy()] * RANKS for number, tensor in shared.items()}
        parameters |= {number: self.tensors[name] for name, number in graph.tensors.items()}
        self.channel.send((graph.proto, [parameters[number] for number in range(len(parameters))]))
        results = self.channel.receive()

        count = len(results) - len(graph.states)
        self.tensors.update(zip(graph.states, results[count:], strict=True))
        for first, *others in results[:count]:
            assert all(np.array_equal(first, other) for other in others), "the ranks' outputs differ"
        return tuple(torch.from_numpy(ranks[0]) for ranks in results[:count])
