"""The Thinker's entry in the catalog."""

from typing import Any

import torch

from qwen25_omni_neuron.backends.protocol import Backend, Inputs, range_spec, tensor_spec
from qwen25_omni_neuron.checkpoint.config import DecoderConfig, ModelConfig
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.checkpoint.tensors import TensorShapes
from qwen25_omni_neuron.components.buckets import Buckets, ByKind
from qwen25_omni_neuron.components.decoder.buckets import DecoderBucket
from qwen25_omni_neuron.components.decoder.component import DecoderComponent
from qwen25_omni_neuron.components.protocol import Settings
from qwen25_omni_neuron.components.thinker import graph, runner, scores, weights

SCORED_TOKENS = 128  # in a call. Their logits take 78 MB.


class ThinkerComponent(DecoderComponent):
    """The language model, which reads the prompt and writes the reply's text."""

    name, rank_weights = "thinker", staticmethod(weights.rank_weights)
    graph_version, module, runner = graph.VERSION, graph.Thinker, runner.ThinkerRunner
    chunks = (64, 128, 512)  # a one-line question, with its system prompt, fits the first
    optional_kinds = ("thinker_scores",)

    def optional_buckets(self, backend: type[Backend], buckets: Buckets) -> ByKind:
        length, tokens = max((length, tokens) for tokens, length in buckets.thinker_prefill)
        return {"thinker_scores": [(min(SCORED_TOKENS, tokens, length), length)]}

    def bucket_problem(self, config: Any, settings: Settings) -> str | None:
        if problem := super().bucket_problem(config, settings):
            return problem
        if any(
            not 2 <= tokens <= length <= settings.max_model_len
            for tokens, length in settings.buckets.thinker_scores
        ):
            return (
                "The thinker_scores buckets need chunks of at least 2 tokens, and cache lengths from the "
                f"chunk's up to {settings.max_model_len}, which is max_model_len."
            )
        return None

    def sizes(self, settings: Settings) -> list[DecoderBucket]:
        return [*super().sizes(settings), *runner.scores_buckets(settings)]

    def inputs(self, config: DecoderConfig, bucket: DecoderBucket, dtype: torch.dtype) -> Inputs:
        embeddings = tensor_spec(dtype, bucket.batch, bucket.tokens, config.hidden_size)
        inputs = embeddings, *super().inputs(config, bucket, dtype)
        if not isinstance(bucket, runner.ScoresBucket):
            return inputs
        groups = range_spec(scores.group_count(config.vocab_size))
        return *inputs, tensor_spec(torch.int32, bucket.tokens, 1), groups

    def layer_values(self, config: DecoderConfig, bucket: DecoderBucket, shard: Shard) -> tuple[int, int]:
        attention, activations = super().layer_values(config, bucket, shard)
        logits = isinstance(bucket, runner.ScoresBucket) * bucket.tokens * config.vocab_size
        return attention, max(activations, logits)

    def region_layers(self, config: DecoderConfig, bucket: DecoderBucket) -> int | None:
        return super().region_layers(config, bucket) if bucket.tokens > 1 else None

    def check_tensors(self, config: ModelConfig, shapes: TensorShapes) -> None:
        super().check_tensors(config, shapes)
        weights.embedding_table(config.thinker, shapes)
