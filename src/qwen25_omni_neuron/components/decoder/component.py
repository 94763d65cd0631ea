"""What the Thinker's and the Talker's entries in the catalog share."""

from dataclasses import replace
from functools import partial
from operator import attrgetter

import torch

from qwen25_omni_neuron.backends.protocol import Backend, GraphSpec, Inputs, range_spec, tensor_spec
from qwen25_omni_neuron.checkpoint.config import DecoderConfig
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.components.buckets import SHORT_CACHE, ByKind
from qwen25_omni_neuron.components.decoder.buckets import DecoderBucket, cache_size, decoder_buckets
from qwen25_omni_neuron.components.protocol import Component, Settings
from qwen25_omni_neuron.layers.kv_cache import blocks_for


class DecoderComponent(Component):
    """A decoder with a KV cache. Its two kinds of bucket are NAME_prefill and NAME_decode."""

    has_cache, bucket_name = True, attrgetter("name")
    extra_rows = 0  # what a request may hold of its cache beyond max_model_len
    chunks: tuple[int, ...] = (128, 512)  # the default lengths of a prefill call over the short cache

    def default_buckets(self, backend: type[Backend], max_model_len: int, max_num_seqs: int) -> ByKind:
        capacity = max_model_len + self.extra_rows
        short = min(SHORT_CACHE, capacity)
        # Short chunks serve a conversation's turn. That of 512 costs far less for each token, yet holds up a
        # stream only briefly.
        prefill = [(min(tokens, short), short) for tokens in self.chunks] + [(min(512, capacity), capacity)]
        # Batch sizes are few, because eight rows are projected to cost little more than one. The short cache
        # makes a large batch's step much cheaper.
        # Each graph takes minutes to compile, so above 8 slots the batch of 8 takes the place of that of 4.
        between = [batch for batch in ((4,) if max_num_seqs <= 8 else (8, 16)) if batch < max_num_seqs]
        decode = [(batch, length) for batch in (1, max_num_seqs) for length in (short, capacity)]
        decode += [(batch, short) for batch in between]
        return {f"{self.name}_prefill": prefill, f"{self.name}_decode": decode}

    def bucket_problem(self, config: DecoderConfig | None, settings: Settings) -> str | None:
        prefill, decode = (getattr(settings.buckets, f"{self.name}_{kind}") for kind in ("prefill", "decode"))
        slots, capacity = settings.max_num_seqs, settings.max_model_len + self.extra_rows
        if max(length for _, length in prefill) != capacity or min(prefill)[0] < 2:
            return (
                f"The {self.name}_prefill buckets need chunks of at least 2 tokens, and a longest cache "
                f"length of exactly {capacity}, which follows from max_model_len."
            )
        widest, its_length = max(decode)
        if its_length != capacity or widest > slots or any(length > capacity for _, length in decode):
            return (
                f"The {self.name}_decode buckets may not exceed {slots}x{capacity}, which follows from "
                f"max_num_seqs and max_model_len, and the largest batch must have cache length {capacity}."
            )
        return None

    def sizes(self, settings: Settings) -> list[DecoderBucket]:
        return decoder_buckets(self.name, settings)

    def inputs(self, config: DecoderConfig, bucket: DecoderBucket, dtype: torch.dtype) -> Inputs:
        """The inputs that both decoders end with. Each puts its own before them."""
        cos = sin = tensor_spec(dtype, bucket.batch, bucket.tokens, config.head_dim)
        table = tensor_spec(torch.int32, bucket.batch, blocks_for(bucket.cache_length))
        places = tensor_spec(torch.int32, 3, bucket.batch, bucket.tokens)
        last_rows = tensor_spec(torch.int32, bucket.batch)
        return cos, sin, table, places, last_rows, range_spec(bucket.attended_rows)

    def layer_values(self, config: DecoderConfig, bucket: DecoderBucket, shard: Shard) -> tuple[int, int]:
        scores = shard.split(config.num_attention_heads).width * (bucket.attended_rows + bucket.tokens)
        widest = max(config.hidden_size, shard.split(2 * config.intermediate_size).width)
        return bucket.batch * bucket.tokens * scores, bucket.batch * bucket.tokens * widest

    def spec(self, config: DecoderConfig, settings: Settings) -> GraphSpec:
        spec = super().spec(config, settings)
        module = partial(self.module, config, settings.dtype_of(self.name), cache_size(self.name, settings))
        layout_bucket = self.sizes(settings)[0].name if settings.weight_layout else None
        return replace(spec, module=module, layout_bucket=layout_bucket)
