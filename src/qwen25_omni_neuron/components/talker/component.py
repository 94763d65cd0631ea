"""The Talker's entry in the catalog."""

from typing import Any

import torch

from qwen25_omni_neuron.backends.protocol import Inputs, tensor_spec
from qwen25_omni_neuron.components.buckets import MAX_SPEECH_TOKENS
from qwen25_omni_neuron.components.decoder.buckets import DecoderBucket
from qwen25_omni_neuron.components.decoder.component import DecoderComponent
from qwen25_omni_neuron.components.talker import graph, runner, weights


class TalkerComponent(DecoderComponent):
    """The decoder that turns the Thinker's hidden states into speech codes."""

    name, for_speech, rank_weights = "talker", True, staticmethod(weights.rank_weights)
    graph_version, module, runner = graph.VERSION, graph.Talker, runner.TalkerRunner
    extra_rows = MAX_SPEECH_TOKENS + 2  # the voice and the first reply token come before the codes

    def inputs(self, config: Any, bucket: DecoderBucket, dtype: torch.dtype) -> Inputs:
        codes = tensor_spec(torch.int32, bucket.batch, bucket.tokens)
        states = tensor_spec(dtype, bucket.batch, bucket.tokens, config.embedding_size)
        return codes, states, *super().inputs(config, bucket, dtype)
