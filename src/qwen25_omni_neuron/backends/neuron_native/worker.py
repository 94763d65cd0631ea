"""The rank processes of the `neuron-native` back end. They alone import the SDK, and each has one core."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch._dynamo  # before the fork, so that it is imported once
from torch import nn

from qwen25_omni_neuron.backends.neuron_native.capture import captured, functional_collectives
from qwen25_omni_neuron.backends.neuron_native.fence import Fence
from qwen25_omni_neuron.backends.neuron_native.primitives import for_neuron
from qwen25_omni_neuron.backends.protocol import CACHE, GraphCall, GraphSpec, Outputs
from qwen25_omni_neuron.backends.pytorch.rank import Function, Rank
from qwen25_omni_neuron.backends.ranks.worker import Place, fork_ranks


class NativeRank(Rank):
    """One core's graphs. They may be compiled only while `warming`."""

    device = "neuron"
    swap = staticmethod(for_neuron)

    def __init__(self, place: Place) -> None:
        os.environ.update(
            dict.fromkeys(("RANK", "LOCAL_RANK"), str(place.rank)),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(place.size)),
            TORCH_NEURONX_NEFF_LOCAL_CACHE_DIR=str(place.scratch / "locks"),
            TORCH_NEURONX_HLO_CACHE_DIR=str(place.scratch / "hlo"),
            TORCHINDUCTOR_CACHE_DIR=str(place.scratch),
        )
        os.environ.setdefault("TORCH_NEURONX_NEFF_CACHE_DIR", str(place.scratch / CACHE))
        os.environ.setdefault("TORCH_NEURONX_DEBUG_DIR", str(place.scratch / "logs"))
        self._sdk, self._metrics = import_module("torch_neuronx"), import_module("torch_neuronx.metrics")
        group = place.join("neuron")  # this picks the core and starts the runtime
        torch.compiler.set_stance("fail_on_recompile")
        self._fence = Fence(self._sdk.synchronize, partial(place.barrier.wait, place.rank))
        super().__init__(place.rank, functional_collectives(place.size, group.group_name))

    def capture(self, module: nn.Module, spec: GraphSpec) -> Function:
        return captured(module, spec, fence=self._fence)

    @contextmanager
    def warming(self, *arguments: Any) -> Iterator[None]:
        """Lets a bucket be traced, with the compiler's flags. The stance is global, but no call runs now."""
        os.environ.update(*arguments)  # the SDK reads them anew for each graph
        # A bundled trace holds the SDK's lowering too, so a load that finds it repeats neither.
        with torch.compiler.set_stance("default"), torch._functorch.config.patch(bundled_autograd_cache=True):
            yield

    def download(self, call: GraphCall, outputs: Outputs) -> Outputs:
        self._sdk.synchronize()  # the work was only queued, and its errors are raised here
        # An output is copied whole or not at all, because a core may compile a graph for each slice.
        rows = [len(output) for output in outputs] if call.rows is None else call.rows
        return tuple(
            output.cpu()[:count] if count else torch.empty(0, *output.shape[1:], dtype=output.dtype)
            for output, count in zip(outputs, rows, strict=False)
        )

    def cache_misses(self) -> int:
        """How many graphs the SDK has not found in its cache."""
        return self._metrics.get_counter_value("CompilationCache.PersistentMisses") or 0

    def fallbacks(self) -> list[str]:
        """The operations that the SDK has run on the host instead, which it does without a word."""
        return self._sdk.get_fallback_ops()


if __name__ == "__main__":
    fork_ranks(NativeRank)
