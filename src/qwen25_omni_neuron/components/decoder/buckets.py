"""The shapes of a decoder's calls."""

from dataclasses import dataclass

from qwen25_omni_neuron.components.protocol import Settings
from qwen25_omni_neuron.layers.kv_cache import BLOCK_ROWS, CacheSize, blocks_for


@dataclass(frozen=True, order=True)
class DecoderBucket:
    """The shape of one decoder graph: a decode step if `tokens` is 1, or else a prompt chunk."""

    batch: int
    tokens: int  # in each row of the batch
    cache_length: int

    @property
    def name(self) -> str:
        """The name of its graph."""
        if self.tokens == 1:
            return f"decode_{self.batch}x{self.cache_length}"
        return f"prefill_{self.tokens}x{self.cache_length}"

    @property
    def attended_rows(self) -> int:
        """The cache rows that the graph reads. Those past `cache_length` are always masked."""
        return blocks_for(self.cache_length) * BLOCK_ROWS

    def last_row(self, row: int, tokens: int) -> int:
        """Where the last of a row's `tokens` is, among all those that go through the layers together."""
        return row * self.tokens + tokens - 1


def decoder_buckets(decoder: str, settings: Settings) -> list[DecoderBucket]:
    """Lists the graphs of the Thinker or the Talker. The smallest decode graph comes first."""
    prefill, decode = (getattr(settings.buckets, f"{decoder}_{kind}") for kind in ("prefill", "decode"))
    buckets = [DecoderBucket(1, tokens, length) for tokens, length in prefill]
    buckets += [DecoderBucket(batch, 1, length) for batch, length in decode]
    return sorted(buckets, key=lambda bucket: (bucket.tokens, bucket.batch, bucket.cache_length))


def cache_size(decoder: str, settings: Settings) -> CacheSize:
    """The size of a decoder's KV cache: `kv_cache_tokens`, and what each running request adds to its context.

    That is a block that it fills in part and, in the Talker, its speech.
    """
    longest = max(bucket.cache_length for bucket in decoder_buckets(decoder, settings))
    added = blocks_for(longest - settings.max_model_len + 1)
    return CacheSize(blocks_for(settings.kv_cache_tokens) + settings.max_num_seqs * added, longest)
