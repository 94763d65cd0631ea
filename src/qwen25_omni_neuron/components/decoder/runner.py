"""The host side of a decoder: choose a bucket, pad, call, trim."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import Graph
from qwen25_omni_neuron.checkpoint.config import DecoderConfig
from qwen25_omni_neuron.components.decoder.buckets import DecoderBucket
from qwen25_omni_neuron.layers import rotary
from qwen25_omni_neuron.layers.kv_cache import CacheSize

CALL_COST_IN_TOKENS = 64  # a call reads all the weights, however short its chunk


@dataclass(frozen=True)
class Run:
    """Consecutive tokens of one request."""

    slot: int
    start: int  # the first token's index in the slot
    inputs: tuple[Tensor, ...]  # the graph's own inputs, each [tokens, ...]
    positions: Tensor  # [3, tokens]

    def __len__(self) -> int:
        return self.positions.shape[1]


@dataclass(frozen=True)
class RunOutput:
    logits: Tensor  # [vocabulary], after the run's last token
    hidden: Tensor | None  # [tokens, width], where the graph returns it


class DecoderRunner:
    def __init__(
        self,
        graph: Graph,
        config: DecoderConfig,
        buckets: Sequence[DecoderBucket],
        cache: CacheSize,
        dtype: torch.dtype,
    ) -> None:
        self.graph, self.buckets, self.cache, self.dtype = graph, buckets, cache, dtype
        self.max_batch = max(bucket.batch for bucket in buckets)
        self.max_chunk = max(bucket.tokens for bucket in buckets)
        self._frequencies = rotary.frequencies(config.head_dim, config.rope_theta)
        self._axis_of_frequency = torch.arange(3).repeat_interleave(torch.tensor(config.mrope_section))

    def chunk_length(self, start: int, remaining: int) -> int:
        """How many of a prompt's `remaining` tokens to prefill in the next call."""
        options = {
            min(bucket.tokens, bucket.cache_length - start)
            for bucket in self.buckets
            if bucket.tokens > 1 and bucket.cache_length > start
        }
        if remaining >= max(options):
            return max(options)
        return min(
            remaining, min(options, key=lambda size: -(-remaining // size) * (size + CALL_COST_IN_TOKENS))
        )

    def run(self, runs: Sequence[Run]) -> list[RunOutput]:
        """One graph call: a chunk of one prompt, or one token for each of several requests."""
        bucket = self._bucket_for(runs)
        shape = (bucket.batch, bucket.tokens)
        inputs = [like.new_zeros(*shape, *like.shape[1:]) for like in runs[0].inputs]
        positions = torch.zeros(*shape, 3)
        slots = torch.zeros(bucket.batch, dtype=torch.int32)
        indexes = torch.full(shape, self.cache.capacity, dtype=torch.int32)
        last_rows = torch.zeros(bucket.batch, dtype=torch.int32)
        for row, run in enumerate(runs):
            for padded, given in zip(inputs, run.inputs, strict=True):
                padded[row, : len(run)] = given
            positions[row, : len(run)] = run.positions.T
            slots[row] = run.slot
            indexes[row, : len(run)] = torch.arange(run.start, run.start + len(run))
            last_rows[row] = row * bucket.tokens + len(run) - 1
        cos, sin = rotary.tables(positions[..., self._axis_of_frequency] * self._frequencies, self.dtype)
        cache_range = torch.arange(bucket.cache_length, dtype=torch.int32)

        logits, *hidden = self.graph(bucket.name, *inputs, cos, sin, slots, indexes, last_rows, cache_range)
        return [
            RunOutput(logits[row], hidden[0][row, : len(run)] if hidden else None)
            for row, run in enumerate(runs)
        ]

    def _bucket_for(self, runs: Sequence[Run]) -> DecoderBucket:
        # A device checks no index, so a wrong one would silently write into another request's slot.
        for run in runs:
            if not (0 <= run.slot < self.cache.slots and 0 <= run.start <= self.cache.capacity - len(run)):
                raise IndexError(
                    f"{len(run)} tokens at {run.start} of slot {run.slot} are outside {self.cache}"
                )
        tokens, end = max(map(len, runs)), max(run.start + len(run) for run in runs)
        for bucket in self.buckets:
            if bucket.batch >= len(runs) and bucket.tokens >= tokens and bucket.cache_length >= end:
                return bucket
        raise IndexError(f"no bucket takes {len(runs)} rows of {tokens} tokens that end at {end}")
