"""Turns a mel spectrogram into a waveform, a window at a time: the interface, and the host's vocoder."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.config import VocoderConfig
from qwen25_omni_neuron.checkpoint.tensors import Tensors
from qwen25_omni_neuron.components.calls import Call, Runner, Work
from qwen25_omni_neuron.components.vocoder.layers import Layer, Memory
from qwen25_omni_neuron.components.vocoder.network import build_network, normalize
from qwen25_omni_neuron.components.vocoder.weights import host_weights
from qwen25_omni_neuron.errors import InputError

SAMPLE_RATE = 24000

# Long enough to pay for reading the weights, short enough that a layer's signal stays in cache.
WINDOW_FRAMES = 64


class VocoderRunner(Runner):
    """Turns the mel of an utterance into samples as it arrives, on the host or on a device."""

    samples_per_frame: int
    reach: int  # a frame's samples are final once this many later frames have arrived

    @abstractmethod
    def stream(self) -> Any:
        """Starts an utterance."""

    @abstractmethod
    def advance(self, stream: Any, finished: Tensor, provisional: Tensor | None) -> Work[tuple[Tensor, int]]:
        """Takes the next frames. Returns new samples, and how many of those are final.

        The rest are a preview: how the utterance would end if the `provisional` frames were its last.
        """

    @abstractmethod
    def finish(self, stream: Any) -> Work[Tensor]:
        """Ends the utterance, and returns its remaining samples."""

    def waveform(self, mel: Tensor) -> Work[Tensor]:
        """Returns the samples of a whole utterance."""
        stream = self.stream()
        samples, _ = yield from self.advance(stream, mel, None)
        return torch.cat([samples, (yield from self.finish(stream))])


class Vocoder(VocoderRunner):
    """BigVGAN on the host. Any number of streams may share its weights, from any threads."""

    on_host = True

    def __init__(self, config: VocoderConfig, tensors: Tensors, dtype: torch.dtype) -> None:
        self._mel_dim = config.mel_dim
        self._network = build_network(config, host_weights(config, tensors, dtype))
        self.samples_per_frame = config.samples_per_frame
        self.reach = self._network.furthest(self.samples_per_frame - 1)

    def stream(self) -> "VocoderStream":
        return VocoderStream(self._network, self._mel_dim)

    def advance(
        self, stream: "VocoderStream", finished: Tensor, provisional: Tensor | None
    ) -> Work[tuple[Tensor, int]]:
        return (yield Call(self, partial(_vocode, stream, finished, provisional)))

    def finish(self, stream: "VocoderStream") -> Work[Tensor]:
        return (yield Call(self, stream.finish))

    def run(self, items: Sequence[Callable[[], Tensor]]) -> list[Tensor]:
        """Each item is one call of a stream's method."""
        return [item() for item in items]


class VocoderStream:
    """One utterance. However its mel is split, the float32 pieces join into the same waveform."""

    def __init__(self, network: Layer, mel_dim: int) -> None:
        self._network = network
        self._mel_dim = mel_dim
        self._memory: Memory | None = {}

    def push(self, mel: Tensor) -> Tensor:
        """Takes the next [frames, mel_dim] and returns the samples that are now final, possibly none."""
        samples, self._memory = self._advance(mel, last=False)
        return samples

    def preview(self, mel: Tensor) -> Tensor:
        """What `push(mel)` and then `finish()` would return, leaving the stream as it is."""
        return self._advance(mel, last=True)[0]

    def finish(self) -> Tensor:
        """Ends the utterance and returns its remaining samples."""
        samples = self.preview(torch.empty(0, self._mel_dim))
        self._memory = None
        return samples

    @torch.no_grad()
    def _advance(self, mel: Tensor, last: bool) -> tuple[Tensor, Memory]:
        if self._memory is None:
            raise InputError("This vocoder stream has finished. Start another with Vocoder.stream().")
        if mel.ndim != 2 or mel.shape[1] != self._mel_dim:
            raise InputError(f"The mel has shape {list(mel.shape)}. Pass it as [frames, {self._mel_dim}].")
        memory = dict(self._memory)
        windows = mel.split(WINDOW_FRAMES)
        pieces = [
            self._network(normalize(window), memory, last and window is windows[-1]) for window in windows
        ]
        return torch.cat(pieces).flatten().clamp_(-1, 1), memory


def _vocode(stream: VocoderStream, finished: Tensor, provisional: Tensor | None) -> tuple[Tensor, int]:
    settled = stream.push(finished)
    return settled if provisional is None else torch.cat([settled, stream.preview(provisional)]), len(settled)
