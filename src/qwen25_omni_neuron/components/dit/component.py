"""The DiT's entry in the catalog."""

from dataclasses import replace
from operator import attrgetter

import torch

from qwen25_omni_neuron.backends.protocol import Backend, GraphSpec, Inputs, tensor_spec
from qwen25_omni_neuron.checkpoint.config import DitConfig, ModelConfig
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.checkpoint.tensors import TensorShapes
from qwen25_omni_neuron.components.buckets import Buckets, ByKind
from qwen25_omni_neuron.components.dit import graph, runner, weights
from qwen25_omni_neuron.components.dit.buckets import DitBucket, dit_buckets
from qwen25_omni_neuron.components.protocol import Component, Settings
from qwen25_omni_neuron.components.vocoder import weights as vocoder_weights


class DitComponent(Component):
    """The diffusion transformer. A bucket's size is a `DitBucket`."""

    name, for_speech, optional_kinds = "dit", True, ("dit_steps",)
    graph_version, module, runner = graph.VERSION, graph.Dit, runner.DitRunner
    rank_weights, bucket_name = staticmethod(weights.rank_weights), staticmethod(attrgetter("name"))

    def default_buckets(self, backend: type[Backend], max_model_len: int, max_num_seqs: int) -> ByKind:
        # Sizes double, as a small tile's time is mostly fixed cost. A stream's tiles start small and grow.
        return {"dit": (2, 4, 8, 16, 32)}

    def optional_buckets(self, backend: type[Backend], buckets: Buckets) -> ByKind:
        # A larger tile takes so long that the cost of a call hardly counts.
        steps = ((2, 3), (2, 4), (4, 3), (4, 4), (8, 3), (8, 4), (16, 4))
        return {
            "dit_steps": [(blocks, evaluations) for blocks, evaluations in steps if blocks in buckets.dit]
        }

    def bucket_problem(self, config: DitConfig | None, settings: Settings) -> str | None:
        if config and min(settings.buckets.dit) <= (look_ahead := len(config.look_ahead_layers)):
            return f"Each dit bucket needs at least {look_ahead + 1} blocks, to hold the look-ahead."
        if any(evaluations not in (3, 4) for _, evaluations in settings.buckets.dit_steps):
            return "Each dit_steps bucket is BLOCKSx4, for a Runge-Kutta step, or BLOCKSx3, for Euler steps."
        return None

    def sizes(self, settings: Settings) -> list[DitBucket]:
        return dit_buckets(settings.buckets)

    def inputs(self, config: DitConfig, bucket: DitBucket, dtype: torch.dtype) -> Inputs:
        size, blocks, tiles = config.block_size, bucket.blocks, bucket.tiles
        return (
            tensor_spec(torch.float32, blocks, size, config.mel_dim),
            tensor_spec(torch.int32, blocks, size // config.repeats),
            tensor_spec(torch.int32, blocks),
            tensor_spec(torch.int32, blocks + tiles),
            tensor_spec(torch.int32, blocks + tiles, size),
            tensor_spec(torch.float32, tiles, 2, config.hidden_size),
            tensor_spec(torch.int32, tiles, bucket.evaluations),
            tensor_spec(torch.float32, tiles, bucket.evaluations, bucket.evaluations),
            tensor_spec(torch.int32, tiles, bucket.evaluations),
            tensor_spec(torch.int32, tiles),
        )

    def layer_values(self, config: DitConfig, bucket: DitBucket, shard: Shard) -> tuple[int, int]:
        scores = config.num_attention_heads * 3 * config.block_size  # 3 blocks in reach
        rows = 2 * bucket.blocks  # a guided and an unguided half
        own = shard.split(rows).width * config.block_size
        return own * scores, (own * config.ff_mult + rows * config.block_size) * config.hidden_size

    def region_layers(self, config: DitConfig, bucket: DitBucket) -> int | None:
        return None

    def spec(self, config: DitConfig, settings: Settings) -> GraphSpec:
        return replace(super().spec(config, settings), uniform_rows=True)

    def check_tensors(self, config: ModelConfig, shapes: TensorShapes) -> None:
        super().check_tensors(config, shapes)
        list(weights.host_weights(config.of("dit"), shapes))
        vocoder_weights.host_weights(config.of("vocoder"), shapes, torch.float32)  # it loads with the DiT
