"""Chooses the next token on the host, with transformers' rules in transformers' order."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qwen25_omni_neuron.errors import EngineError


@dataclass(frozen=True)
class Generators:
    """A request's random generators. They are separate, so that one's draws do not shift another's."""

    text: torch.Generator
    codes: torch.Generator
    noise: torch.Generator

    @classmethod
    def from_seed(cls, seed: int | None) -> "Generators":
        """Derives all three from one seed, or from a random one."""
        seed = secrets.randbits(63) if seed is None else int(seed) % 2**64
        text, codes = np.random.SeedSequence(seed).generate_state(2).tolist()
        # The noise takes the seed itself, to equal the reference's after `torch.manual_seed(seed)`.
        return cls(*(torch.Generator().manual_seed(each) for each in (text, codes, seed)))


class Sampler:
    """Called with logits, it returns the next token, and remembers it for the repetition penalty."""

    def __init__(
        self,
        generator: torch.Generator,
        *,
        temperature: float,
        top_k: int,
        top_p: float,
        repetition_penalty: float,
        history: Sequence[int],
        forbidden: Sequence[int] = (),
    ) -> None:
        self._generator, self._temperature = generator, float(temperature)
        self._top_k, self._top_p, self._penalty = int(top_k), float(top_p), float(repetition_penalty)
        self._history = torch.tensor(sorted(set(history)))
        self._forbidden = torch.tensor(forbidden, dtype=torch.int64)

    def __call__(self, logits: Tensor) -> int:
        if not np.isfinite(logits.numpy()).all():
            raise EngineError(
                "The model's logits are not finite. Check the weights, or compile with --dtype float32.",
                code="not_finite",
            )
        scores = self._scores(logits)
        if self._temperature == 0:
            token = int(scores.numpy().argmax())
        else:
            tokens, chances = self.candidates(scores)
            token = int(tokens[torch.multinomial(chances, 1, generator=self._generator)])
        if self._penalty != 1 and token not in self._history:
            self._history = torch.cat([self._history, torch.tensor([token])])
        return token

    def candidates(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens that top-k and top-p leave, by id, and the chance of each."""
        scores = (scores.double() - scores.max()) / self._temperature
        if 0 < self._top_k < len(scores):
            tokens = (scores >= scores.topk(self._top_k).values[-1]).nonzero()[:, 0]
        else:
            tokens = torch.arange(len(scores))
        chances = scores[tokens].softmax(0)
        if self._top_p < 1:
            ranked, order = chances.sort(descending=True, stable=True)
            likelier = ranked.cumsum(0) - ranked
            chances[order[1:][likelier[1:] >= self._top_p]] = 0
        return tokens, chances / chances.sum()

    def _scores(self, logits: Tensor) -> Tensor:
        scores = logits.clone()
        if self._penalty != 1:
            seen = scores[self._history]
            scores[self._history] = torch.where(seen > 0, seen / self._penalty, seen * self._penalty)
        scores[self._forbidden] = -torch.inf
        return scores
