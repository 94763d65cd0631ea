"""The DiT's stage: codes in; pieces of mel out."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.voices import Voice
from qwen25_omni_neuron.components.calls import Steps
from qwen25_omni_neuron.components.dit.runner import DitRunner
from qwen25_omni_neuron.components.dit.solver import SOLVERS
from qwen25_omni_neuron.components.dit.stream import MelStream
from qwen25_omni_neuron.engine.channels import Until
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.stages.codes import CodeStage


@dataclass(frozen=True)
class MelPiece:
    finished: Tensor
    provisional: Tensor | None  # a guess at the frames that follow, or None at the end of the speech


class MelStage:
    def __init__(
        self, model: Model, source: CodeStage, voice: Voice, options: Options, noise: torch.Generator
    ) -> None:
        self.pieces: deque[MelPiece] = deque()
        self._source, self._voice, self._noise = source, voice, noise
        self._dit: DitRunner = model.runner("dit")
        self._solver = SOLVERS[options.speech_quality]

    def run_whole(self) -> Steps[None]:
        yield Until(lambda: self._source.finish_reason)
        mel = yield from self._dit.mel(self._source.codes, self._voice, self._noise, self._solver)
        self.pieces.append(MelPiece(mel, None))

    def run_streaming(self, has_room: Callable[[int], bool]) -> Steps[None]:
        """The tiles follow from the number of codes alone, never from when they arrive.

        `has_room` tells, from the frames made so far, whether the reader wants more.
        """
        source, stream = self._source, MelStream(self._dit, self._voice, self._noise, self._solver)
        while True:
            yield Until(lambda: len(source.codes) >= stream.codes_wanted or source.finish_reason)
            yield Until(lambda: has_room(stream.finished_frames))
            if len(source.codes) < stream.codes_wanted:
                break
            self.pieces.append(MelPiece(*(yield from stream.advance(source.codes))))
        self.pieces.append(MelPiece((yield from stream.finish(source.codes)), None))
