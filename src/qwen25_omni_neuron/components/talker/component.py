"""The Talker's entry in the catalog."""

from typing import Any

import torch

from qwen25_omni_neuron.backends.protocol import Backend, Inputs, range_spec, tensor_spec
from qwen25_omni_neuron.components.buckets import CODES_PER_CALL, MAX_SPEECH_TOKENS, Buckets, ByKind
from qwen25_omni_neuron.components.decoder.buckets import DecoderBucket
from qwen25_omni_neuron.components.decoder.component import DecoderComponent
from qwen25_omni_neuron.components.protocol import Settings
from qwen25_omni_neuron.components.talker import graph, runner, weights

SHORTEST_STEPS_CACHE = 2 * CODES_PER_CALL  # `verify` makes two calls


class TalkerComponent(DecoderComponent):
    """The decoder that turns the Thinker's hidden states into speech codes."""

    name, for_speech, rank_weights = "talker", True, staticmethod(weights.rank_weights)
    graph_version, module, runner = graph.VERSION, graph.Talker, runner.TalkerRunner
    extra_rows = MAX_SPEECH_TOKENS + 2  # the voice and the first reply token come before the codes
    optional_kinds = ("talker_steps",)

    def optional_buckets(self, backend: type[Backend], buckets: Buckets) -> ByKind:
        sizes = [(batch, length) for batch, length in buckets.talker_decode if length >= SHORTEST_STEPS_CACHE]
        return {"talker_steps": sizes if backend.calls_are_costly else []}

    def bucket_problem(self, config: Any, settings: Settings) -> str | None:
        slots, capacity = settings.max_num_seqs, settings.max_model_len + self.extra_rows
        if problem := super().bucket_problem(config, settings):
            return problem
        if any(
            batch > slots or not SHORTEST_STEPS_CACHE <= length <= capacity
            for batch, length in settings.buckets.talker_steps
        ):
            return (
                f"The talker_steps buckets may not exceed {slots}x{capacity}, which follows from "
                f"max_num_seqs and max_model_len, and need a cache length of at least {SHORTEST_STEPS_CACHE}."
            )
        return None

    def sizes(self, settings: Settings) -> list[DecoderBucket]:
        return [*super().sizes(settings), *runner.steps_buckets(settings)]

    def region_layers(self, config: Any, bucket: DecoderBucket) -> int | None:
        is_prefill = bucket.tokens > 1 and not isinstance(bucket, runner.StepsBucket)
        return super().region_layers(config, bucket) if is_prefill else None

    def inputs(self, config: Any, bucket: DecoderBucket, dtype: torch.dtype) -> Inputs:
        codes = tensor_spec(torch.int32, bucket.batch, bucket.tokens)
        states = tensor_spec(dtype, bucket.batch, bucket.tokens, config.embedding_size)
        inputs = codes, states, *super().inputs(config, bucket, dtype)
        if not isinstance(bucket, runner.StepsBucket):
            return inputs
        return (
            *inputs,
            tensor_spec(torch.float32, bucket.batch, config.vocab_size),
            tensor_spec(torch.float32, bucket.batch, bucket.tokens),
            tensor_spec(torch.float32, bucket.batch, 1),
            range_spec(config.vocab_size),
        )
