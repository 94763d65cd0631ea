"""The few moves that turn Hugging Face tensors into one rank's weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import NamedTensors
from qwen25_omni_neuron.checkpoint.sharding import Split
from qwen25_omni_neuron.checkpoint.tensors import Tensors


@dataclass(frozen=True)
class Converter:
    """Reads names under the prefix `source`, and yields names under the prefix `target`."""

    tensors: Tensors
    source: str = ""
    target: str = ""

    def within(self, target: str, source: str) -> "Converter":
        return Converter(self.tensors, f"{self.source}{source}.", f"{self.target}{target}.")

    def read(self, source: str, *shape: int) -> Tensor:
        return self.tensors.read(self.source + source, *shape)

    def whole(self, target: str, source: str, *shape: int, bias: bool = False) -> NamedTensors:
        """A layer that every rank has in full."""
        yield f"{self.target}{target}.weight", self.read(f"{source}.weight", *shape)
        if bias:
            yield f"{self.target}{target}.bias", self.read(f"{source}.bias", shape[0])

    def columns(
        self, target: str, sources: Mapping[str, Split], inputs: int, *, bias: bool, unbiased: str = ""
    ) -> NamedTensors:
        """Layers split by output and fused into one. The source named `unbiased` gets zeros."""
        yield (
            f"{self.target}{target}.weight",
            _fuse(
                [
                    split.take(self.read(f"{name}.weight", split.whole_width, inputs))
                    for name, split in sources.items()
                ]
            ),
        )
        if bias:
            biases = {
                name: split.take(self.read(f"{name}.bias", split.whole_width))
                for name, split in sources.items()
                if name != unbiased
            }
            zeros = next(iter(biases.values())).new_zeros
            yield (
                f"{self.target}{target}.bias",
                _fuse([biases.get(name, zeros(split.width)) for name, split in sources.items()]),
            )

    def rows(self, target: str, source: str, split: Split, outputs: int, *, bias: bool) -> NamedTensors:
        """A `RowLinear`: split by input, with its bias whole."""
        weight = self.read(f"{source}.weight", outputs, split.whole_width)
        yield f"{self.target}{target}.part.weight", split.take(weight, dim=1)
        if bias:
            yield f"{self.target}{target}.bias", self.read(f"{source}.bias", outputs)

    def gated_mlp(self, width: int, inner: Split, *, bias: bool) -> NamedTensors:
        yield from self.columns(
            "mlp.gate_up", {"mlp.gate_proj": inner, "mlp.up_proj": inner}, width, bias=bias
        )
        yield from self.rows("mlp.down", "mlp.down_proj", inner, width, bias=bias)

    def mlp(self, target: str, up: str, down: str, inputs: int, inner: Split, outputs: int) -> NamedTensors:
        yield from self.columns(f"{target}.up", {up: inner}, inputs, bias=True)
        yield from self.rows(f"{target}.down", down, inner, outputs, bias=True)


def _fuse(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
