"""Chooses the next token on the host, with transformers' rules in transformers' order."""

import secrets
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from qwen25_omni_neuron.engine.sampling.choice import choose
from qwen25_omni_neuron.errors import EngineError

DRAWS_AT_ONCE = 64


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


def check_finite(logits: np.ndarray) -> None:
    """Refuses logits, or figures made from them, that hold NaN or infinity."""
    if not np.isfinite(logits).all():
        raise EngineError(
            "The model's logits are not finite. Check the weights, or compile with --dtype float32.",
            code="not_finite",
        )


class Sampler:
    """Called with logits, it returns the next token, and remembers it for the penalties."""

    def __init__(
        self,
        generator: torch.Generator,
        vocab_size: int,
        *,
        temperature: float,
        top_k: int,
        top_p: float,
        repetition_penalty: float,
        history: Sequence[int],
        forbidden: Sequence[int] = (),
        min_p: float = 0,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        logit_bias: Mapping[int, float] | None = None,
    ) -> None:
        self._generator, self.temperature = generator, float(temperature)
        self._top_k, self._top_p, self._penalty = int(top_k), float(top_p), float(repetition_penalty)
        # A factor for every token costs the same however long the history is.
        self._factors = np.ones(vocab_size, np.float32)
        self._factors[np.array(history, np.intp)] = self._penalty
        self._forbidden = np.array(forbidden, np.intp)
        self._draws: deque[float] = deque()
        self._min_p, self._presence, self._frequency = float(min_p), presence_penalty, frequency_penalty
        self._biases = self._costs = None
        if logit_bias:
            self._biases = np.zeros(vocab_size, np.float32)
            self._biases[list(logit_bias)] = list(logit_bias.values())
        if presence_penalty or frequency_penalty:
            self._costs = np.zeros(vocab_size, np.float32)
        self._uses = Counter[int]()

    def __call__(self, logits: Tensor, allowed: np.ndarray | None = None) -> int:
        """Returns the next token. `allowed` is a mask of the tokens to choose among."""
        scores = self._scores(logits.numpy())
        if allowed is None:
            token = self._choose(scores)
        else:
            (ids,) = allowed.nonzero()
            token = int(ids[self._choose(scores.take(ids))])
        self._remember(token)
        return token

    @property
    def penalties(self) -> np.ndarray:
        """Each token's repetition penalty, or 0 where it is forbidden, for a graph that samples."""
        penalties = self._factors.copy()
        penalties[self._forbidden] = 0
        return penalties

    def next_draws(self, count: int) -> list[float]:
        """The uniform numbers that it will use next. They are not used up."""
        while len(self._draws) < count:
            self._draws += torch.rand(DRAWS_AT_ONCE, generator=self._generator, dtype=torch.float64).tolist()
        return list(islice(self._draws, count))

    def accept(self, tokens: Sequence[int]) -> None:
        """Goes on as if it had chosen these tokens, which a graph chose with `next_draws`."""
        for token in tokens:
            self._draw()
            self._remember(token)

    def _choose(self, scores: np.ndarray) -> int:
        if self.temperature == 0:
            return int(scores.argmax())
        return choose(scores, self.temperature, self._top_k, self._top_p, self._draw, self._min_p)

    def _remember(self, token: int) -> None:
        self._factors[token] = self._penalty
        if self._costs is not None:
            self._uses[token] += 1
            self._costs[token] = self._presence + self._frequency * self._uses[token]

    def _draw(self) -> float:
        if not self._draws:
            self.next_draws(1)
        return self._draws.popleft()

    def _scores(self, logits: np.ndarray) -> np.ndarray:
        check_finite(logits)
        scores = self._after_repetition(logits if self._biases is None else logits + self._biases)
        return scores if self._costs is None else scores - self._costs

    def _after_repetition(self, logits: np.ndarray) -> np.ndarray:
        if self._penalty == 1 and not len(self._forbidden):
            return logits
        # A positive logit is divided and a negative one multiplied, so a penalty above 1 takes the lesser.
        scores = logits / self._factors
        (np.minimum if self._penalty > 1 else np.maximum)(scores, logits * self._factors, out=scores)
        scores[self._forbidden] = -np.inf
        return scores
