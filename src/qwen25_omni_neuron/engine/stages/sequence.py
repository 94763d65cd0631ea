"""Feeds one request's rows to a decoder: the Thinker or the Talker."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qwen25_omni_neuron.components.calls import Call, Work
from qwen25_omni_neuron.components.decoder.runner import DecoderRunner, Run, RunOutput
from qwen25_omni_neuron.engine.cache.leases import Lease


class Sequence:
    """One request's rows in a decoder."""

    def __init__(
        self,
        runner: DecoderRunner,
        lease: Lease,
        positions: Tensor,
        *,
        wants_hidden: bool = False,
        held: int | None = None,
        checks_chunks: bool = False,
    ) -> None:
        """`positions` are the whole prompt's. The cache has its first `held` rows, by default `lease.cached`.

        With `checks_chunks`, every chunk of the prompt returns logits, and not only the last.
        """
        self._runner, self.lease, self._positions = runner, lease, positions
        self.length = self._held = lease.cached if held is None else held
        self.wants_hidden, self._checks_chunks = wants_hidden, checks_chunks
        # Generated tokens count on from the prompt's highest position, which need not be its last.
        self._position_offset = int(positions.max()) + 1 - positions.shape[1]

    @property
    def prompt_left(self) -> int:
        """How many rows of the prompt are still to prefill."""
        return self._positions.shape[1] - self.length

    def prefill_chunk(self, *inputs: Tensor) -> Work[tuple[slice, RunOutput]]:
        """Runs the next chunk of `inputs`, the prompt's uncached rows. Returns its slice and its output."""
        first, count = self.length - self._held, self._runner.chunk_length(self.length, self.prompt_left)
        wants_logits = self._checks_chunks or count == self.prompt_left
        return slice(first, first + count), (yield from self.feed(count, inputs, wants_logits))

    def feed(
        self,
        count: int,
        inputs: tuple[Tensor, ...],
        wants_logits: bool = True,
        kind: Callable[..., Run] = Run,
    ) -> Work[Any]:
        """Runs the next `count` rows of `inputs`, as this kind of run, and returns the runner's output."""
        start = self.length
        if self._held == self.lease.cached:
            self.lease.note_chunk(start)
        chunk = tuple(each[start - self._held :][:count] for each in inputs)
        return (yield from self._run(chunk, self._positions[:, start : start + count], wants_logits, kind))

    def branch(self, tokens: int) -> "Sequence":
        """A new sequence that goes on from this finished prompt, with `tokens` reply tokens to prefill."""
        positions = torch.cat([self._positions, self._next_positions(tokens)], dim=1)
        return Sequence(self._runner, self.lease, positions, held=self.length)

    def decode(self, *inputs: Tensor) -> Work[tuple[Tensor, RunOutput]]:
        """Runs one more token, and says which position it had."""
        position = self._next_positions(1)
        return position, (yield from self._run(inputs, position))

    def _next_positions(self, count: int) -> Tensor:
        first = self.length + self._position_offset
        return torch.from_numpy(np.array([range(first, first + count)] * 3, np.int64))

    def _run(
        self,
        inputs: tuple[Tensor, ...],
        positions: Tensor,
        wants_logits: bool = True,
        kind: Callable[..., Run] = Run,
    ) -> Work[RunOutput]:
        end = self.length + positions.shape[1]
        place = self.lease.blocks(end), self.length, inputs, positions
        run = kind(*place, wants_logits=wants_logits, wants_hidden=self.wants_hidden)
        output = yield Call(self._runner, run)
        self.length = end
        return output
