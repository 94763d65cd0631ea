"""The vision encoder's entry in the catalog."""

import torch

from qwen25_omni_neuron.backends.protocol import Backend, Inputs, tensor_spec
from qwen25_omni_neuron.checkpoint.config import VisionConfig
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.components.buckets import ByKind
from qwen25_omni_neuron.components.protocol import Component, Settings
from qwen25_omni_neuron.components.vision import graph, runner, weights


class VisionComponent(Component):
    """The encoder of images and video. A bucket's size is a number of patches."""

    name = "vision"
    graph_version, module, runner = graph.VERSION, graph.VisionEncoder, runner.VisionRunner
    rank_weights, bucket_name = staticmethod(weights.rank_weights), staticmethod(graph.bucket_name)
    compile_last = True  # its graphs are the largest, and the likeliest to fail

    def default_buckets(self, backend: type[Backend], max_model_len: int, max_num_seqs: int) -> ByKind:
        # A graph of 16,384 patches is estimated to be near the Neuron compiler's limit on instructions.
        return {"vision": (1024, 4096, 8192) if backend.limits_graph_size else (1024, 4096, 8192, 16384)}

    def bucket_problem(self, config: VisionConfig, settings: Settings) -> str | None:
        window, sizes = config.window_side**2, list(self.sizes(settings))
        if any(patches % window for patches in sizes):
            return f"Each vision bucket must be a multiple of {window} patches, not {sizes}."
        return None

    def inputs(self, config: VisionConfig, patches: int, dtype: torch.dtype) -> Inputs:
        cos = sin = tensor_spec(torch.float32, patches, config.head_dim)
        return tensor_spec(dtype, patches, config.patch_values), cos, sin, tensor_spec(torch.int32, patches)

    def region_layers(self, config: VisionConfig, patches: int) -> int | None:
        return 2  # its blocks are of two kinds, and each mix of them is traced

    def layer_values(self, config: VisionConfig, patches: int, shard: Shard) -> tuple[int, int]:
        scores = shard.split(config.num_heads).width * min(patches, graph.QUERIES_AT_ONCE)
        widest = max(config.hidden_size, shard.split(2 * config.intermediate_size).width)
        return patches * scores, patches * widest
