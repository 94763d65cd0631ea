"""The audio encoder's entry in the catalog."""

import torch

from qwen25_omni_neuron.backends.protocol import Backend, Inputs, tensor_spec
from qwen25_omni_neuron.checkpoint.config import AudioConfig
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.components.audio import graph, runner, weights
from qwen25_omni_neuron.components.buckets import ByKind
from qwen25_omni_neuron.components.protocol import Component


class AudioComponent(Component):
    """The encoder of sound. A bucket's size is a number of 2 s chunks."""

    name = "audio"
    graph_version, module, runner = graph.VERSION, graph.AudioEncoder, runner.AudioRunner
    rank_weights, bucket_name = staticmethod(weights.rank_weights), staticmethod(graph.bucket_name)

    def default_buckets(self, backend: type[Backend], max_model_len: int, max_num_seqs: int) -> ByKind:
        return {"audio": (4, 16)}

    def inputs(self, config: AudioConfig, chunks: int, dtype: torch.dtype) -> Inputs:
        frames = chunks, config.chunk_frames
        return tensor_spec(dtype, *frames, config.num_mel_bins), tensor_spec(torch.int32, *frames)

    def layer_values(self, config: AudioConfig, chunks: int, shard: Shard) -> tuple[int, int]:
        scores = shard.split(config.encoder_attention_heads).width * config.n_window**2
        widest = max(3 * config.d_model, shard.split(config.encoder_ffn_dim).width)
        return chunks * scores, chunks * config.chunk_frames * widest
