"""The host side of a decoder: choose a bucket, pad, call, trim."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qwen25_omni_neuron.backends.catalog import BACKENDS
from qwen25_omni_neuron.backends.protocol import Graph, GraphCall, Outputs
from qwen25_omni_neuron.checkpoint.config import DecoderConfig
from qwen25_omni_neuron.checkpoint.tensors import Tensors
from qwen25_omni_neuron.components.decoder.buckets import DecoderBucket, cache_size, decoder_buckets
from qwen25_omni_neuron.components.decoder.costs import step_cost
from qwen25_omni_neuron.components.graph_runner import GraphRunner
from qwen25_omni_neuron.components.protocol import Settings
from qwen25_omni_neuron.layers import rotary
from qwen25_omni_neuron.layers.kv_cache import BLOCK_ROWS, SPARE, blocks_for

CALL_COST_IN_TOKENS = 64  # a call reads all the weights, however short its chunk
NOT_RETURNED = torch.empty(0)


@dataclass(frozen=True)
class Run:
    """Consecutive tokens of one request."""

    blocks: Sequence[int]  # the request's, in order, as far as these tokens reach
    start: int  # the first token's index among its rows
    inputs: tuple[Tensor, ...]  # the graph's own inputs, each [tokens, ...]
    positions: Tensor  # [3, tokens]
    _: KW_ONLY
    wants_logits: bool = True
    wants_hidden: bool = True

    def __len__(self) -> int:
        return self.positions.shape[1]

    @property
    def end(self) -> int:
        """How many rows its request has after it."""
        return self.start + len(self)


@dataclass(frozen=True)
class RunOutput:
    """What a decoder returns for one `Run`. What the run does not want, or the graph lacks, is empty."""

    logits: Tensor  # [vocabulary] in float32, after the run's last token
    hidden: Tensor  # [tokens, width]


class DecoderRunner(GraphRunner):
    """Runs prompt chunks one at a time, and decode steps in batches. Its items are `Run`s."""

    name: str  # of the component

    def __init__(self, graph: Graph, config: DecoderConfig, settings: Settings, tensors: Tensors) -> None:
        self.graph, self.config, self.dtype = graph, config, settings.dtype_of(self.name)
        self.buckets, self.cache = decoder_buckets(self.name, settings), cache_size(self.name, settings)
        self.max_batch = max(bucket.batch for bucket in self.buckets)
        self._reads_padding = BACKENDS[settings.backend_of(self.name)].reads_padding
        self._cost = cache(partial(step_cost, config, settings.ranks_of(self.name), self.dtype.itemsize))
        # The first half turns backwards, which gives the signs of `rotary.tables` in fewer operations.
        frequencies = rotary.frequencies(config.head_dim, config.rope_theta).numpy()
        self._frequencies = np.concatenate([-frequencies, frequencies])
        self._axis_of_frequency = np.tile(np.arange(3).repeat(config.mrope_section), 2)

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

    def fits(self, runs: Sequence[Run]) -> bool:
        return len(runs) == 1 or (len(runs) <= self.max_batch and all(len(run) == 1 for run in runs))

    def first_batch(self, runs: Sequence[Run]) -> Sequence[int]:
        """Splits long requests from short ones, if two calls cost less than one at the longest length."""
        whole = range(len(runs))
        if len(runs) == 1 or not self._reads_padding:
            return whole
        lengths = {bucket.cache_length for bucket in self._buckets_for(runs[0])}
        ends = [run.end for run in runs]
        plans: list[list[Sequence[int]]] = [[whole]]
        for length in sorted(length for length in lengths if min(ends) <= length < max(ends)):
            with_first = [at for at in whole if (ends[at] <= length) == (ends[0] <= length)]
            plans.append([with_first, [at for at in whole if at not in with_first]])

        def cost(plan: list[Sequence[int]]) -> float:
            return sum(self._cost(self._smallest_bucket([runs[at] for at in call])) for call in plan)

        return min(plans, key=cost)[0] if len(plans) > 1 else whole

    def bucket(self, runs: Sequence[Run]) -> str:
        """The name of the graph that these runs would take."""
        return self._bucket_for(runs).name

    def work(self, runs: Sequence[Run]) -> tuple[str, int, int]:
        return ("step", len(runs), 1) if len(runs[0]) == 1 else ("chunk", self._bucket_for(runs).tokens, 1)

    def pack(self, runs: Sequence[Run]) -> GraphCall:
        """A call is a chunk of one prompt, or one token for each of several requests."""
        bucket = self._bucket_for(runs)
        logits = rows_up_to_last([run.wants_logits for run in runs])
        hidden = rows_up_to_last([run.wants_hidden for run in runs]) * len(runs[0])
        return GraphCall(bucket.name, self._inputs(runs, bucket), rows=(logits, hidden))

    def unpack(self, runs: Sequence[Run], outputs: Outputs) -> list[Any]:
        logits, *hidden = outputs
        return [
            RunOutput(
                logits[row].float() if run.wants_logits else NOT_RETURNED,
                hidden[0][row : row + len(run)] if hidden and run.wants_hidden else NOT_RETURNED,
            )
            for row, run in enumerate(runs)
        ]

    def _inputs(self, runs: Sequence[Run], bucket: DecoderBucket) -> tuple[Tensor, ...]:
        own = [_padded(rows, bucket) for rows in zip(*(run.inputs for run in runs), strict=True)]
        # Small writes are quicker in NumPy than in PyTorch.
        positions = np.zeros((bucket.batch, bucket.tokens, 3), np.float32)
        table = np.full((bucket.batch, blocks_for(bucket.cache_length)), SPARE, np.int32)
        places = np.zeros((3, bucket.batch, bucket.tokens), np.int32)
        (indexes, blocks, offsets), last_rows = places, np.zeros(bucket.batch, np.int32)
        for row, run in enumerate(runs):
            count, held = len(run), blocks_for(run.end)
            positions[row, :count] = run.positions.numpy().T
            table[row, :held] = run.blocks[:held]
            rows, last_rows[row] = range(run.start, run.end), bucket.last_row(row, count)
            indexes[row] = range(run.start, run.start + bucket.tokens)
            blocks[row, :count] = [run.blocks[index // BLOCK_ROWS] for index in rows]
            offsets[row, :count] = [index % BLOCK_ROWS for index in rows]
        angles = torch.from_numpy(positions.take(self._axis_of_frequency, axis=-1) * self._frequencies)
        cos, sin = angles.cos().type(self.dtype), angles.sin().type(self.dtype)
        return *own, cos, sin, *map(torch.from_numpy, (table, places, last_rows))

    def _bucket_for(self, runs: Sequence[Run]) -> DecoderBucket:
        # A device checks no index, so a wrong one would silently write into another request's block.
        for run in runs:
            in_table = run.start >= 0 and run.end <= min(self.cache.longest, len(run.blocks) * BLOCK_ROWS)
            if not (in_table and min(run.blocks) > SPARE and max(run.blocks) <= self.cache.blocks):
                raise IndexError(f"rows {run.start} to {run.end} of {run.blocks} are outside {self.cache}")
        if bucket := self._smallest_bucket(runs):
            return bucket
        raise IndexError(f"no bucket takes the rows {[(run.start, run.end) for run in runs]}")

    def _smallest_bucket(self, runs: Sequence[Run]) -> DecoderBucket | None:
        tokens, end = max(map(len, runs)), max(run.end for run in runs)
        for bucket in self._buckets_for(runs[0]):
            if bucket.batch >= len(runs) and bucket.tokens >= tokens and bucket.cache_length >= end:
                return bucket
        return None

    def _buckets_for(self, run: Run) -> Sequence[DecoderBucket]:
        return self.buckets


def rows_up_to_last(wanted: Sequence[bool]) -> int:
    """How many of an output's first rows hold all those that are wanted."""
    return max((row + 1 for row, is_wanted in enumerate(wanted) if is_wanted), default=0)


def _padded(rows: Sequence[Tensor], bucket: DecoderBucket) -> Tensor:
    if bucket.batch == bucket.tokens == 1:
        return rows[0].unsqueeze(0)
    if len(rows) == bucket.batch and all(row.shape[0] == bucket.tokens for row in rows):
        return torch.stack(tuple(rows))
    padded = rows[0].new_zeros(bucket.batch, bucket.tokens, *rows[0].shape[1:])
    for at, row in enumerate(rows):
        padded[at, : row.shape[0]] = row
    return padded
