"""The DiT's entry in the catalog."""

from dataclasses import replace

import torch

from qwen25_omni_neuron.backends.protocol import Backend, GraphSpec, Inputs, tensor_spec
from qwen25_omni_neuron.checkpoint.config import DitConfig, ModelConfig
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.checkpoint.tensors import TensorShapes
from qwen25_omni_neuron.components.buckets import ByKind
from qwen25_omni_neuron.components.dit import graph, runner, weights
from qwen25_omni_neuron.components.protocol import Component, Settings
from qwen25_omni_neuron.components.vocoder import weights as vocoder_weights


class DitComponent(Component):
    """The diffusion transformer. A bucket's size is a number of blocks of 24 mel frames."""

    name, for_speech = "dit", True
    graph_version, module, runner = graph.VERSION, graph.Dit, runner.DitRunner
    rank_weights, bucket_name = staticmethod(weights.rank_weights), staticmethod(graph.bucket_name)

    def default_buckets(self, backend: type[Backend], max_model_len: int, max_num_seqs: int) -> ByKind:
        return {"dit": (2, 4, 8, 16, 32)}

    def bucket_problem(self, config: DitConfig | None, settings: Settings) -> str | None:
        if config and min(self.sizes(settings)) <= (look_ahead := len(config.look_ahead_layers)):
            return f"Each dit bucket needs at least {look_ahead + 1} blocks, to hold the look-ahead."
        return None

    def inputs(self, config: DitConfig, blocks: int, dtype: torch.dtype) -> Inputs:
        size = config.block_size
        return (
            tensor_spec(torch.float32, blocks * size, config.mel_dim),
            tensor_spec(torch.int32, blocks * size // config.repeats),
            tensor_spec(torch.float32, 2, config.hidden_size),
            tensor_spec(torch.int32, 1),
            tensor_spec(torch.float32, 1 + blocks, size, config.head_dim),
            tensor_spec(torch.float32, 1 + blocks, size, config.head_dim),
            tensor_spec(torch.int32, 1 + blocks, size),
            tensor_spec(torch.float32, *graph.edges_shape(config)),
            tensor_spec(torch.int32, 1),
        )

    def layer_values(self, config: DitConfig, blocks: int, shard: Shard) -> int:
        scores = shard.split(config.num_attention_heads).width * 3 * config.block_size  # 3 blocks in reach
        widest = max(config.hidden_size, shard.split(config.ff_mult * config.hidden_size).width)
        return 2 * blocks * config.block_size * (scores + widest)  # a guided and an unguided half

    def spec(self, config: DitConfig, settings: Settings) -> GraphSpec:
        return replace(super().spec(config, settings), uniform_rows=True)

    def check_tensors(self, config: ModelConfig, shapes: TensorShapes) -> None:
        super().check_tensors(config, shapes)
        list(weights.host_weights(config.of("dit"), shapes))
        vocoder_weights.host_weights(config.of("vocoder"), shapes, torch.float32)  # it loads with the DiT
