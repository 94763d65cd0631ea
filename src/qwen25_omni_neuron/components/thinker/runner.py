"""The Thinker's host side: the shared decoder runner, and the embedding table."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import Graph
from qwen25_omni_neuron.checkpoint.config import DecoderConfig
from qwen25_omni_neuron.checkpoint.tensors import Tensors
from qwen25_omni_neuron.components.decoder.runner import DecoderRunner
from qwen25_omni_neuron.components.settings import Settings
from qwen25_omni_neuron.components.thinker.graph import buckets, cache_size
from qwen25_omni_neuron.components.thinker.weights import host_weights


class ThinkerRunner(DecoderRunner):
    def __init__(self, graph: Graph, config: DecoderConfig, settings: Settings, tensors: Tensors) -> None:
        super().__init__(graph, config, buckets(settings), cache_size(settings), settings.dtype_of("thinker"))
        self.embeddings = dict(host_weights(config, tensors))["embeddings"]

    def embed(self, token_ids: Tensor | Sequence[int]) -> Tensor:
        return self.embeddings[torch.as_tensor(token_ids)].to(self.dtype)
