"""Executes rank 0's HLO on every rank, as Trainium does: as one `Graph`, or as a whole back end."""

import itertools
import os
from concurrent.futures import Future
from contextlib import contextmanager
from unittest import mock

import torch

from qwen25_omni_neuron.backends.catalog import BACKENDS
from qwen25_omni_neuron.backends.lowering.lowered import lower
from qwen25_omni_neuron.backends.lowering.violations import violations
from qwen25_omni_neuron.backends.neuron.backend import NeuronBackend
from qwen25_omni_neuron.backends.pipe import start_worker
from qwen25_omni_neuron.backends.protocol import checked_weights
from qwen25_omni_neuron.checkpoint.sharding import Shard

RANKS = 4
_keys = itertools.count()


@contextmanager
def replicas():
    """A channel to jax, which must be configured before its import and so has a process of its own."""
    environment = {
        **os.environ,
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_X64": "1",  # for int64 constants
        # With excess precision, XLA would skip roundings to bfloat16 that the graph asks for.
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={RANKS} --xla_allow_excess_precision=false",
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
        self.channel, self.spec, self.called, self.key = channel, spec, set(), next(_keys)
        module = spec.build()
        states = {name: torch.zeros_like(state, device="cpu") for name, state in module.named_buffers()}
        shards = [
            dict(checked_weights(module, weights(Shard(rank, RANKS)))) | states for rank in range(RANKS)
        ]
        self._ask("load", {graph.bucket: graph for graph in lowered}, shards)

    def __call__(self, call):
        self.spec.check_call(call)
        self.called.add(call.bucket)
        outputs = self._ask("call", call.bucket, self.spec.arguments(call.bucket, call.inputs))
        for first, *others in outputs:
            equal = (torch.allclose(first, other, rtol=0, atol=0, equal_nan=True) for other in others)
            assert all(equal), "the ranks' outputs differ"
        (done := Future()).set_result(call.trimmed([ranks[0] for ranks in outputs]))
        return done

    def _ask(self, action, *arguments):
        self.channel.send((action, self.key, *arguments))
        return self.channel.receive()


class HloBackend:
    """Runs the HLO that neuronx-cc would be given for the build that was compiled last."""

    stores_graphs, on_gpu = True, False

    def __init__(self, channel):
        self.channel, self.graphs, self._waiting, self._lowered = channel, {}, [], {}

    def toolchain(self, spec, built):
        return {}

    def compile(self, spec, folder, workdir, advance):
        self._waiting.append(spec)  # the first load lowers them all, since each lowering starts a process
        (folder / "placeholder").touch()

    def load(self, spec, weights, folder, advance):
        if waiting := self._waiting:
            self._waiting = []
            self._lowered = {(graph.component, graph.bucket): graph for graph in lower(waiting)}
        lowered = [self._lowered[spec.component, bucket] for bucket in spec.buckets]
        assert [each for graph in lowered for each in violations(spec, graph)] == []
        self.graphs[spec.component] = HloGraph(self.channel, spec, lowered, weights)
        return self.graphs[spec.component]

    def problem(self):
        return None

    def close(self):
        pass


@contextmanager
def hlo_for_neuron():
    """Within it, whatever is compiled or loaded for `neuron` goes to the `HloBackend` that it yields."""
    with replicas() as channel:
        backend = HloBackend(channel)
        # The defaults stay those of the real back end.
        replacement = type("Replacement", (NeuronBackend,), {"__new__": lambda *_: backend})
        with mock.patch.dict(BACKENDS, neuron=replacement):
            yield backend
