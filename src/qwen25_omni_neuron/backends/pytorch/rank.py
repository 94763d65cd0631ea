"""One rank on one PyTorch device. A back end gives it a device, collectives, primitives and a capture."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor, nn

from qwen25_omni_neuron.backends.protocol import GraphCall, GraphSpec, Outputs, RankWeights, host_range
from qwen25_omni_neuron.backends.pytorch.in_place import in_place
from qwen25_omni_neuron.backends.pytorch.loading import load_rank
from qwen25_omni_neuron.layers.collectives import Collectives
from qwen25_omni_neuron.progress import Advance, ignore

Function = Callable[..., Outputs]


class Rank:
    """Loads its share of a component, and runs that component's calls. As it stands, it runs on the host."""

    device = "cpu"
    swap = staticmethod(in_place)

    def __init__(self, index: int = 0, collectives: Collectives | None = None) -> None:
        self.index, self._collectives = index, collectives or Collectives()

    def load(
        self, spec: GraphSpec, weights: RankWeights, advance: Advance = ignore
    ) -> Callable[[GraphCall], Outputs]:
        """Returns the function that runs a call. The weights are freed with that function."""
        module = load_rank(
            spec, weights, self.index, self._collectives, advance, swap=self.swap, device=self.device
        )
        forward = self.capture(module, spec)
        constant = cache(lambda length: host_range(length).to(self.device))

        def run(call: GraphCall) -> Outputs:
            outputs = forward(*spec.arguments(call.bucket, map(self.upload, call.inputs), constant))
            return self.download(call, outputs)

        return run

    def capture(self, module: nn.Module, spec: GraphSpec) -> Function:
        """Returns the module's `forward` as this device runs it. A bucket's first call may capture it."""
        return torch.inference_mode()(module.forward)

    def warming(self, *arguments: object) -> AbstractContextManager[object]:
        """Surrounds the first call of a bucket."""
        return nullcontext()

    def upload(self, tensor: Tensor) -> Tensor:
        """Puts one input where the captured function takes it."""
        return tensor

    def download(self, call: GraphCall, outputs: Outputs) -> Outputs:
        """Brings the outputs to the host, or at least the rows that the call needs."""
        return outputs
