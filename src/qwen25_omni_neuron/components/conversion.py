"""Turns Hugging Face tensors into one rank's weights, a layer at a time."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import NamedTensors
from qwen25_omni_neuron.checkpoint.config import DecoderConfig
from qwen25_omni_neuron.checkpoint.sharding import Shard, Split
from qwen25_omni_neuron.checkpoint.tensors import Tensors


@dataclass(frozen=True)
class Converter:
    """Reads names under the prefix `source`, and yields names under the prefix `target`."""

    tensors: Tensors
    source: str = ""
    target: str = ""

    def within(self, target: str, source: str) -> "Converter":
        """A converter for a submodule, with both prefixes extended."""
        return Converter(self.tensors, f"{self.source}{source}.", f"{self.target}{target}.")

    def read(self, source: str, *shape: int) -> Tensor:
        """Reads a tensor under the source prefix."""
        return self.tensors.read(self.source + source, *shape)

    def whole(self, target: str, source: str, *shape: int, bias: bool = False) -> NamedTensors:
        """Yields a layer that every rank has in full."""
        yield f"{self.target}{target}.weight", self.read(f"{source}.weight", *shape)
        if bias:
            yield f"{self.target}{target}.bias", self.read(f"{source}.bias", shape[0])

    def columns(
        self, target: str, sources: Mapping[str, Split], inputs: int, *, bias: bool, unbiased: str = ""
    ) -> NamedTensors:
        """Yields layers split by output and fused into one. The source named `unbiased` gets a zero bias."""
        weights = (
            split.take(self.read(f"{name}.weight", split.whole_width, inputs))
            for name, split in sources.items()
        )
        yield f"{self.target}{target}.weight", _fuse(list(weights))
        if bias:
            biases = {
                name: split.take(self.read(f"{name}.bias", split.whole_width))
                for name, split in sources.items()
                if name != unbiased
            }
            zeros = next(iter(biases.values())).new_zeros
            parts = [biases.get(name, zeros(split.width)) for name, split in sources.items()]
            yield f"{self.target}{target}.bias", _fuse(parts)

    def rows(self, target: str, source: str, split: Split, outputs: int, *, bias: bool) -> NamedTensors:
        """Yields a `RowLinear`: split by input, with its bias whole."""
        weight = self.read(f"{source}.weight", outputs, split.whole_width)
        yield f"{self.target}{target}.part.weight", split.take(weight, dim=1)
        if bias:
            yield f"{self.target}{target}.bias", self.read(f"{source}.bias", outputs)

    def gated_mlp(self, width: int, inner: Split, *, bias: bool) -> NamedTensors:
        """Yields a `GatedMLP`, from Qwen2's gate, up and down projections."""
        yield from self.columns(
            "mlp.gate_up", {"mlp.gate_proj": inner, "mlp.up_proj": inner}, width, bias=bias
        )
        yield from self.rows("mlp.down", "mlp.down_proj", inner, width, bias=bias)

    def mlp(self, target: str, up: str, down: str, inputs: int, inner: Split, outputs: int) -> NamedTensors:
        """Yields an `MLP`, from the source layers named `up` and `down`."""
        yield from self.columns(f"{target}.up", {up: inner}, inputs, bias=True)
        yield from self.rows(f"{target}.down", down, inner, outputs, bias=True)

    def decoder(self, config: DecoderConfig, head: str, shard: Shard) -> NamedTensors:
        """Yields a `Decoder`, from a Qwen2 model whose output layer is named `head`."""
        width = config.hidden_size
        queries, kv = shard.split_heads(
            config.num_attention_heads, config.num_key_value_heads, config.head_dim
        )
        # The largest tensor goes first, while there is most room for its temporary copies.
        yield from self.columns("head", {head: shard.split(config.vocab_size)}, width, bias=False)
        yield from self.whole("norm", "model.norm", width)
        for index in range(config.num_hidden_layers):
            layer = self.within(f"layers.{index}", f"model.layers.{index}")
            qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
            yield from layer.whole("attention_norm", "input_layernorm", width)
            yield from layer.columns("qkv", qkv, width, bias=True)
            yield from layer.rows("out", "self_attn.o_proj", queries, width, bias=False)
            yield from layer.whole("mlp_norm", "post_attention_layernorm", width)
            yield from layer.gated_mlp(width, shard.split(config.intermediate_size), bias=False)


def _fuse(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
