"""The Talker's host side: the rows that open a speech, and calls that make several codes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import Graph, GraphCall, Outputs
from qwen25_omni_neuron.checkpoint.config import TalkerConfig
from qwen25_omni_neuron.checkpoint.tensors import Tensors
from qwen25_omni_neuron.components.buckets import CODES_PER_CALL
from qwen25_omni_neuron.components.decoder.buckets import DecoderBucket
from qwen25_omni_neuron.components.decoder.runner import NOT_RETURNED, DecoderRunner, Run, rows_up_to_last
from qwen25_omni_neuron.components.protocol import Settings
from qwen25_omni_neuron.components.talker.graph import NO_CODE
from qwen25_omni_neuron.components.talker.sampling import TEMPERATURES, UNDECIDED


class StepsBucket(DecoderBucket):
    """The shape of a graph that runs its tokens one after another, and draws a code after each."""

    @property
    def name(self) -> str:
        return f"steps_{self.batch}x{self.cache_length}"

    def last_row(self, row: int, tokens: int) -> int:
        return row


def steps_buckets(settings: Settings) -> list[StepsBucket]:
    """Lists the Talker's optional graphs, smallest first."""
    return [StepsBucket(batch, CODES_PER_CALL, length) for batch, length in settings.buckets.talker_steps]


@dataclass(frozen=True)
class StepsRun(Run):
    """`CODES_PER_CALL` tokens of one request. Each that has `NO_CODE` takes the code drawn before it."""

    # The state of the request's sampler
    penalties: np.ndarray = field(default_factory=lambda: np.ones(1))  # for each code; 0 bars it
    draws: Sequence[float] = (0,) * CODES_PER_CALL  # uniform in [0, 1)
    temperature: float = 0


@dataclass(frozen=True)
class StepsOutput:
    """What the Talker returns for one `StepsRun`."""

    logits: Tensor  # [vocabulary], after the last step. It is empty unless the run wants it.
    codes: list[int]  # fewer than `CODES_PER_CALL` where the graph left a draw to the host


class TalkerRunner(DecoderRunner):
    """Runs the Talker. The inputs of a `Run` are codes and Thinker states."""

    name = "talker"
    config: TalkerConfig

    def __init__(self, graph: Graph, config: TalkerConfig, settings: Settings, tensors: Tensors) -> None:
        super().__init__(graph, config, settings, tensors)
        self.steps_buckets = steps_buckets(settings)

    def takes_steps(self, start: int) -> bool:
        """Whether it has a graph for a `StepsRun` that begins at this index."""
        return any(start + CODES_PER_CALL <= bucket.cache_length for bucket in self.steps_buckets)

    def fits(self, runs: Sequence[Run]) -> bool:
        if all(isinstance(run, StepsRun) for run in runs):
            return self._smallest_bucket(runs) is not None
        return super().fits(runs)

    def work(self, runs: Sequence[Run]) -> tuple[str, int, int]:
        return ("steps", len(runs), CODES_PER_CALL) if isinstance(runs[0], StepsRun) else super().work(runs)

    def pack(self, runs: Sequence[Any]) -> GraphCall:
        if not isinstance(runs[0], StepsRun):
            return super().pack(runs)
        bucket, vocabulary = self._bucket_for(runs), self.config.vocab_size
        penalties, draws, temperatures = (
            np.zeros((bucket.batch, n), np.float32) for n in (vocabulary, CODES_PER_CALL, 1)
        )
        least, most = TEMPERATURES
        for row, run in enumerate(runs):
            penalties[row], draws[row] = run.penalties, run.draws
            temperatures[row] = run.temperature and min(max(run.temperature, least), most)
        inputs = *self._inputs(runs, bucket), *map(torch.from_numpy, (penalties, draws, temperatures))
        return GraphCall(
            bucket.name, inputs, (rows_up_to_last([run.wants_logits for run in runs]), len(runs))
        )

    def unpack(self, runs: Sequence[Any], outputs: Outputs) -> list[Any]:
        """Returns a `StepsOutput` for a `StepsRun`, and otherwise a `RunOutput`."""
        if not isinstance(runs[0], StepsRun):
            return super().unpack(runs, outputs)
        logits, codes = outputs
        return [
            StepsOutput(
                logits[row].float() if run.wants_logits else NOT_RETURNED,
                list(takewhile(lambda code: code != UNDECIDED, drawn)),
            )
            for row, (run, drawn) in enumerate(zip(runs, codes.tolist(), strict=True))
        ]

    def opening(
        self, new_states: Tensor, prompt_positions: Tensor, voice: Tensor, first_state: Tensor
    ) -> tuple[tuple[Tensor, Tensor], Tensor]:
        """The inputs to prefill, and all positions: the prompt, then the voice, then the reply's first token.

        `new_states` are those of the prompt's rows that the Talker's cache lacks.
        """
        markers = [self.config.tts_codec_pad_token_id, self.config.tts_codec_start_token_id]
        codes = torch.tensor([NO_CODE] * len(new_states) + markers, dtype=torch.int32)
        states = torch.cat([new_states, voice[None], first_state[None]])
        # These two continue from the last token, as more text would, and not from the highest position.
        positions = torch.cat([prompt_positions, prompt_positions[:, -1:] + torch.tensor([1, 2])], dim=1)
        return (codes, states), positions

    def prompt_inputs(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs to prefill for a prompt's rows alone."""
        return torch.full((len(states),), NO_CODE, dtype=torch.int32), states

    def _buckets_for(self, run: Run) -> Sequence[DecoderBucket]:
        return self.steps_buckets if isinstance(run, StepsRun) else self.buckets
