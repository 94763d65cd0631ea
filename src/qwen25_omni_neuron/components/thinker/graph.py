"""The Thinker's graph: embeddings in; the last logits and all hidden states out."""

from functools import partial

import torch
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import GraphSpec, tensor_spec
from qwen25_omni_neuron.checkpoint.config import DecoderConfig
from qwen25_omni_neuron.components.decoder.buckets import DecoderBucket, decoder_buckets
from qwen25_omni_neuron.components.settings import Settings
from qwen25_omni_neuron.layers.collectives import Collectives
from qwen25_omni_neuron.layers.decoder import Decoder
from qwen25_omni_neuron.layers.kv_cache import CacheAccess, CacheSize

VERSION = 2


class Thinker(Decoder):
    def __init__(
        self, config: DecoderConfig, cache: CacheSize, dtype: torch.dtype, collectives: Collectives
    ) -> None:
        super().__init__(config, cache, collectives)
        self.to(dtype)

    def forward(
        self,
        embeddings: Tensor,
        cos: Tensor,
        sin: Tensor,
        slots: Tensor,
        indexes: Tensor,
        last_rows: Tensor,
        cache_range: Tensor,
    ) -> tuple[Tensor, Tensor]:
        return self.decode(embeddings, cos, sin, CacheAccess.causal(slots, indexes, cache_range), last_rows)


def cache_size(settings: Settings) -> CacheSize:
    return CacheSize(settings.max_num_seqs, settings.max_model_len)


def buckets(settings: Settings) -> list[DecoderBucket]:
    return decoder_buckets(settings.buckets.thinker_prefill, settings.buckets.thinker_decode)


def spec(config: DecoderConfig, settings: Settings) -> GraphSpec:
    dtype = settings.dtype_of("thinker")
    return GraphSpec(
        "thinker",
        settings.ranks_of("thinker"),
        partial(Thinker, config, cache_size(settings), dtype),
        {
            bucket.name: (
                tensor_spec(dtype, bucket.batch, bucket.tokens, config.hidden_size),
                *bucket.shared_inputs(config.head_dim, dtype),
            )
            for bucket in buckets(settings)
        },
        layout_bucket=buckets(settings)[0].name if settings.weight_layout else None,
    )
