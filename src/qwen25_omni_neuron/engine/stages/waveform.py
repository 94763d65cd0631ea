"""The last stage: the vocoder, on a host thread beside the device."""

import time
from collections.abc import Callable
from concurrent.futures import Future

from torch import Tensor

from qwen25_omni_neuron.components.calls import Steps
from qwen25_omni_neuron.components.vocoder.runner import Vocoder
from qwen25_omni_neuron.engine.channels import Until
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.stages.mel import MelStage

FRAMES_IN_A_TURN = 256  # a long speech shares the vocoder's thread in pieces of this size
# The vocoder lags 34 frames behind its input. Up to this frame a listener cannot wait for that, so the
# gap is filled from provisional frames, at the price of some work done twice.
PREVIEWED_FRAMES = 72

OnHost = Callable[[Callable[[], Tensor]], Future[Tensor]]


class WaveformStage:
    def __init__(self, model: Model, source: MelStage, on_host: OnHost) -> None:
        self.seconds = 0.0
        self._source, self._on_host = source, on_host
        vocoder: Vocoder = model.runner("vocoder")
        self.samples_per_frame = vocoder.samples_per_frame
        self._stream = vocoder.stream()

    def run(self, on_samples: Callable[[Tensor], None]) -> Steps[None]:
        frames = final = sent = 0  # frames pushed; samples that the vocoder has settled; samples passed on

        def send(samples: Tensor, start: int) -> None:
            nonlocal sent
            if start + len(samples) > sent:
                on_samples(samples[sent - start :])
                sent = start + len(samples)

        while True:
            yield Until(lambda: self._source.pieces)
            piece = self._source.pieces.popleft()
            for part in piece.finished.split(FRAMES_IN_A_TURN):
                samples = yield from self._vocode(self._stream.push, part)
                send(samples, final)
                frames, final = frames + len(part), final + len(samples)
            if piece.provisional is None:
                send((yield from self._vocode(self._stream.finish)), final)
                return
            if frames <= PREVIEWED_FRAMES:
                guess = yield from self._vocode(self._stream.preview, piece.provisional)
                send(guess[: frames * self.samples_per_frame - final], final)

    def _vocode(self, method: Callable[..., Tensor], *arguments: Tensor) -> Steps[Tensor]:
        def timed() -> Tensor:
            started = time.perf_counter()
            samples = method(*arguments)
            self.seconds += time.perf_counter() - started
            return samples

        future = self._on_host(timed)
        try:
            yield Until(future.done)
        finally:
            future.cancel()  # where the request ended first
        return future.result()
