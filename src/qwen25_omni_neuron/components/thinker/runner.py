"""The Thinker's host side: the shared decoder runner, and the embedding table."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import Graph
from qwen25_omni_neuron.checkpoint.config import DecoderConfig
from qwen25_omni_neuron.checkpoint.tensors import Tensors
from qwen25_omni_neuron.components.decoder.runner import DecoderRunner
from qwen25_omni_neuron.components.protocol import Settings
from qwen25_omni_neuron.components.thinker.weights import embedding_table


class ThinkerRunner(DecoderRunner):
    """Runs the Thinker. The one input of a `Run` is its embeddings."""

    name = "thinker"

    def __init__(self, graph: Graph, config: DecoderConfig, settings: Settings, tensors: Tensors) -> None:
        super().__init__(graph, config, settings, tensors)
        self.embeddings = embedding_table(config, tensors)

    def embed(self, token_ids: Tensor | Sequence[int]) -> Tensor:
        """Looks up the tokens' embeddings, in the Thinker's dtype."""
        return self.embeddings[torch.as_tensor(token_ids)].to(self.dtype)
