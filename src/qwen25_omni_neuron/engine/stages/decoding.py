"""The two kinds of step that the Thinker's and the Talker's stages share."""

from collections.abc import Callable

import torch
from torch import Tensor

from qwen25_omni_neuron.components.calls import Steps
from qwen25_omni_neuron.components.decoder.runner import DecoderRunner, Run, RunOutput
from qwen25_omni_neuron.engine.channels import Decode


class Sequence:
    """One request's place in a decoder's slot."""

    def __init__(self, runner: DecoderRunner, slot: int, positions: Tensor, cached: int = 0) -> None:
        """`positions` are the whole prompt's, of which the slot already holds `cached` rows."""
        self.length = cached
        self._runner, self._slot, self._positions = runner, slot, positions
        # Generated tokens count on from the prompt's highest position, which need not be its last.
        self._position_offset = int(positions.max()) + 1 - positions.shape[1]

    def prefill(
        self, inputs: tuple[Tensor, ...], on_chunk: Callable[[Run, RunOutput], None] | None = None
    ) -> Steps[RunOutput]:
        total = self._positions.shape[1]
        while True:
            rows = slice(
                self.length, self.length + self._runner.chunk_length(self.length, total - self.length)
            )
            run = Run(self._slot, self.length, tuple(each[rows] for each in inputs), self._positions[:, rows])
            yield
            (output,) = self._runner.run([run])
            self.length += len(run)
            if on_chunk:
                on_chunk(run, output)
            if self.length == total:
                return output

    def decode(self, *inputs: Tensor) -> Steps[RunOutput]:
        output = yield Decode(self._runner, Run(self._slot, self.length, inputs, self.next_position()))
        self.length += 1
        return output

    def next_position(self) -> Tensor:
        return torch.full((3, 1), self.length + self._position_offset)
