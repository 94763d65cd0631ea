"""The Thinker's host side: the embedding table, and calls that score every token of a chunk."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import Graph, GraphCall, Outputs
from qwen25_omni_neuron.checkpoint.config import DecoderConfig
from qwen25_omni_neuron.checkpoint.tensors import Tensors
from qwen25_omni_neuron.components.decoder.buckets import DecoderBucket
from qwen25_omni_neuron.components.decoder.runner import NOT_RETURNED, DecoderRunner, Run
from qwen25_omni_neuron.components.protocol import Settings
from qwen25_omni_neuron.components.thinker.scores import GROUP
from qwen25_omni_neuron.components.thinker.weights import embedding_table

FEW_TOKENS = 4  # so few cost less as decode steps, which also share their calls with other requests


class ScoresBucket(DecoderBucket):
    """The shape of a graph that prefills a chunk, and gives the log probabilities after each token."""

    @property
    def name(self) -> str:
        return f"scores_{self.tokens}x{self.cache_length}"


def scores_buckets(settings: Settings) -> list[ScoresBucket]:
    """Lists the Thinker's optional graphs, smallest first."""
    return [ScoresBucket(1, tokens, length) for tokens, length in settings.buckets.thinker_scores]


def empty_scores(rows: int, alternatives: int) -> np.ndarray:
    """A record for each row: its next token's `logprob`, and the likeliest `top_ids` and `top_logprobs`."""
    top = (alternatives,)
    return np.zeros(rows, [("logprob", float), ("top_ids", int, top), ("top_logprobs", float, top)])


@dataclass(frozen=True, kw_only=True)
class ScoresRun(Run):
    """A chunk of two or more tokens of one request, each of which is to score the token after it."""

    next_ids: Tensor  # [tokens]
    alternatives: int = 0  # how many of the likeliest tokens to give too


@dataclass(frozen=True)
class ScoresOutput:
    """What the Thinker returns for one `ScoresRun`."""

    logits: Tensor  # [vocabulary], after the last token. It is empty unless the run wants it.
    scores: np.ndarray  # as in `empty_scores`


class ThinkerRunner(DecoderRunner):
    """Runs the Thinker. The one input of a `Run` is its embeddings."""

    name = "thinker"

    def __init__(self, graph: Graph, config: DecoderConfig, settings: Settings, tensors: Tensors) -> None:
        super().__init__(graph, config, settings, tensors)
        self.embeddings = embedding_table(config, tensors)
        self.scores_buckets = scores_buckets(settings)

    def embed(self, token_ids: Tensor | Sequence[int]) -> Tensor:
        """Looks up the tokens' embeddings, in the Thinker's dtype."""
        return self.embeddings[torch.as_tensor(token_ids)].to(self.dtype)

    def scores_length(self, start: int, remaining: int) -> int:
        """How many of the `remaining` tokens to score in the next call. One token takes a plain `Run`."""
        most = max((min(each.tokens, each.cache_length - start) for each in self.scores_buckets), default=1)
        return max(1, min(most, remaining)) if remaining > FEW_TOKENS else 1

    def work(self, runs: Sequence[Run]) -> tuple[str, int, int]:
        kind, size, units = super().work(runs)
        return "scores" if isinstance(runs[0], ScoresRun) else kind, size, units

    def pack(self, runs: Sequence[Run]) -> GraphCall:
        if not isinstance(run := runs[0], ScoresRun):
            return super().pack(runs)
        bucket = self._bucket_for(runs)
        next_groups = torch.zeros(bucket.tokens, 1, dtype=torch.int32)
        next_groups[: len(run), 0] = run.next_ids // GROUP
        rows = int(run.wants_logits), *[len(run)] * 3
        return GraphCall(bucket.name, (*self._inputs(runs, bucket), next_groups), rows)

    def unpack(self, runs: Sequence[Run], outputs: Outputs) -> list[Any]:
        """Returns a `ScoresOutput` for a `ScoresRun`, and otherwise a `RunOutput`."""
        if not isinstance(run := runs[0], ScoresRun):
            return super().unpack(runs, outputs)
        last, *reduced = outputs
        totals, groups, logits = (each.numpy() for each in reduced)
        scores, best = empty_scores(len(run), run.alternatives), slice(1, 1 + run.alternatives)
        logprobs = logits.astype(float) - totals[..., None]
        scores["logprob"] = logprobs[np.arange(len(run)), 0, run.next_ids.numpy() % GROUP]
        ids = (groups[:, best, None] * GROUP + np.arange(GROUP)).reshape(len(run), -1)
        candidates = logprobs[:, best].reshape(len(run), -1)
        order = np.lexsort((ids, -candidates))[:, : run.alternatives]
        scores["top_ids"] = np.take_along_axis(ids, order, 1)
        scores["top_logprobs"] = np.take_along_axis(candidates, order, 1)
        return [ScoresOutput(last[0].float() if run.wants_logits else NOT_RETURNED, scores)]

    def _buckets_for(self, run: Run) -> Sequence[DecoderBucket]:
        return self.scores_buckets if isinstance(run, ScoresRun) else self.buckets
