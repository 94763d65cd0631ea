"""The rank processes of the `neuron-native` back end. They alone import the SDK, and each has one core."""

import os
from collections.abc import Callable
from importlib import import_module

import torch
import torch._dynamo  # before the fork, so that it is imported once
from torch import Tensor

from qwen25_omni_neuron.backends.in_place import in_place
from qwen25_omni_neuron.backends.neuron_native.capture import captured, functional_collectives
from qwen25_omni_neuron.backends.protocol import CACHE, GraphSpec, RankWeights
from qwen25_omni_neuron.backends.ranks.loading import load_rank
from qwen25_omni_neuron.backends.ranks.worker import Place, fork_ranks


class NativeRank:
    """One core's graphs. Only `warm` may compile."""

    def __init__(self, place: Place) -> None:
        os.environ.update(
            dict.fromkeys(("RANK", "LOCAL_RANK"), str(place.rank)),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(place.size)),
            TORCH_NEURONX_NEFF_LOCAL_CACHE_DIR=str(place.scratch / "locks"),
            TORCH_NEURONX_HLO_CACHE_DIR=str(place.scratch / "hlo"),
        )
        os.environ.setdefault("TORCH_NEURONX_NEFF_CACHE_DIR", str(place.scratch / CACHE))
        os.environ.setdefault("TORCH_NEURONX_DEBUG_DIR", str(place.scratch / "logs"))
        self._sdk, self._metrics = import_module("torch_neuronx"), import_module("torch_neuronx.metrics")
        place.join("neuron")  # this picks the core and starts the runtime
        torch.compiler.set_stance("fail_on_recompile")
        self._place = place
        self._graphs: dict[str, Callable[..., tuple[Tensor, ...]]] = {}

    def load(self, spec: GraphSpec, weights: RankWeights) -> None:
        """Copies this rank's share of a component to its core."""
        place, collectives = self._place, functional_collectives(self._place.size)
        module = load_rank(
            spec, weights, place.rank, collectives, place.advance, swap=in_place, device="neuron"
        )
        self._graphs[spec.component] = captured(module, spec)

    def warm(self, component: str, inputs: tuple[Tensor, ...], flags: dict[str, str]) -> tuple[Tensor, ...]:
        """Traces a bucket and runs it. The stance is global, but no call runs meanwhile."""
        os.environ.update(flags)  # the SDK reads them anew for each graph
        with torch.compiler.set_stance("default"):
            return self.call(component, inputs)

    def call(self, component: str, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Runs a bucket. Only rank 0 returns its outputs."""
        outputs = self._graphs[component](*(tensor.to("neuron") for tensor in inputs))
        self._sdk.synchronize()  # the work was only queued, and its errors are raised here
        return tuple(output.cpu() for output in outputs if self._place.rank == 0)

    def cache_misses(self) -> int:
        """How many graphs the SDK has not found in its cache."""
        return self._metrics.get_counter_value("CompilationCache.PersistentMisses") or 0

    def fallbacks(self) -> list[str]:
        """The operations that the SDK has run on the host instead, which it does without a word."""
        return self._sdk.get_fallback_ops()


if __name__ == "__main__":
    fork_ranks(NativeRank)
