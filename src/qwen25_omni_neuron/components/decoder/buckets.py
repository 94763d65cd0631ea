"""The shapes of a decoder's calls."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from qwen25_omni_neuron.backends.protocol import TensorSpec, tensor_spec
from qwen25_omni_neuron.layers.kv_cache import whole_tiles


@dataclass(frozen=True, order=True)
class DecoderBucket:
    batch: int
    tokens: int  # in each row of the batch
    cache_length: int

    @property
    def name(self) -> str:
        if self.tokens == 1:
            return f"decode_{self.batch}x{self.cache_length}"
        return f"prefill_{self.tokens}x{self.cache_length}"

    @property
    def attended_rows(self) -> int:
        """The cache rows that the graph reads. Those past `cache_length` are always masked."""
        return whole_tiles(self.cache_length)

    def shared_inputs(self, head_dim: int, dtype: torch.dtype) -> tuple[TensorSpec, ...]:
        """cos, sin, slots, indexes, last_rows and cache_range: what follows a decoder's own inputs."""
        return (
            tensor_spec(dtype, self.batch, self.tokens, head_dim),
            tensor_spec(dtype, self.batch, self.tokens, head_dim),
            tensor_spec(torch.int32, self.batch),
            tensor_spec(torch.int32, self.batch, self.tokens),
            tensor_spec(torch.int32, self.batch),
            tensor_spec(torch.int32, self.attended_rows),
        )


def decoder_buckets(prefill: Iterable[Sequence[int]], decode: Iterable[Sequence[int]]) -> list[DecoderBucket]:
    """From (chunk length, cache length) and (batch, cache length) pairs. The smallest decode comes first."""
    buckets = {DecoderBucket(1, tokens, length) for tokens, length in prefill}
    buckets |= {DecoderBucket(batch, 1, length) for batch, length in decode}
    return sorted(buckets, key=lambda bucket: (bucket.tokens, bucket.batch, bucket.cache_length))
