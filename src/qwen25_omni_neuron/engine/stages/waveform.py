"""The last stages: the DiT on the device, and the vocoder beside it on a host thread."""

import time
from collections.abc import Callable
from concurrent.futures import Future

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.voices import Voice
from qwen25_omni_neuron.components.dit.runner import DitRunner
from qwen25_omni_neuron.components.dit.solver import runge_kutta
from qwen25_omni_neuron.components.steps import Steps
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.stages.codes import CodeStage
from qwen25_omni_neuron.engine.tasks import Until

FRAMES_IN_A_TURN = 256  # a long speech shares the vocoder's thread in pieces of this size

OnHost = Callable[[Callable[[], Tensor]], Future[Tensor]]


class WaveformStage:
    def __init__(
        self, model: Model, codes: CodeStage, voice: Voice, noise: torch.Generator, on_host: OnHost
    ) -> None:
        self.samples: list[Tensor] = []
        self.vocoder_seconds = 0.0
        self._codes, self._voice, self._noise, self._on_host = codes, voice, noise, on_host
        self._dit: DitRunner = model.runner("dit")
        self._vocoder = model.runner("vocoder").stream()

    def run(self) -> Steps[None]:
        yield Until(lambda: self._codes.finish_reason)
        if not self._codes.codes:
            return
        mel = yield from self._dit.mel(self._codes.codes, self._voice, self._noise, runge_kutta)
        for piece in mel.split(FRAMES_IN_A_TURN):
            yield from self._vocode(self._vocoder.push, piece)
        yield from self._vocode(self._vocoder.finish)

    def _vocode(self, method: Callable[..., Tensor], *arguments: Tensor) -> Steps[None]:
        def timed() -> Tensor:
            started = time.perf_counter()
            samples = method(*arguments)
            self.vocoder_seconds += time.perf_counter() - started
            return samples

        future = self._on_host(timed)
        yield Until(future.done)
        self.samples.append(future.result())
