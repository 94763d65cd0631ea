"""The Thinker's entry in the catalog."""

import torch

from qwen25_omni_neuron.backends.protocol import Inputs, tensor_spec
from qwen25_omni_neuron.checkpoint.config import DecoderConfig, ModelConfig
from qwen25_omni_neuron.checkpoint.tensors import TensorShapes
from qwen25_omni_neuron.components.decoder.buckets import DecoderBucket
from qwen25_omni_neuron.components.decoder.component import DecoderComponent
from qwen25_omni_neuron.components.thinker import graph, runner, weights


class ThinkerComponent(DecoderComponent):
    """The language model, which reads the prompt and writes the reply's text."""

    name, rank_weights = "thinker", staticmethod(weights.rank_weights)
    graph_version, module, runner = graph.VERSION, graph.Thinker, runner.ThinkerRunner
    chunks = (64, 128, 512)  # a one-line question, with its system prompt, fits the first

    def inputs(self, config: DecoderConfig, bucket: DecoderBucket, dtype: torch.dtype) -> Inputs:
        embeddings = tensor_spec(dtype, bucket.batch, bucket.tokens, config.hidden_size)
        return embeddings, *super().inputs(config, bucket, dtype)

    def region_layers(self, config: DecoderConfig, bucket: DecoderBucket) -> int | None:
        return super().region_layers(config, bucket) if bucket.tokens > 1 else None

    def check_tensors(self, config: ModelConfig, shapes: TensorShapes) -> None:
        super().check_tensors(config, shapes)
        weights.embedding_table(config.thinker, shapes)
