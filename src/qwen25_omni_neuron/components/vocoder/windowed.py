"""The host side of the vocoder on a GPU: cut the mel into overlapping windows, and join their samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import Graph, GraphCall, Outputs
from qwen25_omni_neuron.checkpoint.config import VocoderConfig
from qwen25_omni_neuron.components.calls import Call, Work
from qwen25_omni_neuron.components.graph_runner import GraphRunner
from qwen25_omni_neuron.components.vocoder.graph import bucket_name, reach_of, window_sizes
from qwen25_omni_neuron.components.vocoder.runner import VocoderRunner


@dataclass
class MelBuffer:
    """The mel so far, and how many of its frames have had their final samples."""

    mel: Tensor
    settled: int = 0


class WindowedVocoder(VocoderRunner, GraphRunner):
    """Gives the host vocoder's samples. An item is a window, and the slice of its frames to keep."""

    def __init__(self, graph: Graph, config: VocoderConfig) -> None:
        self.graph, self._mel_dim = graph, config.mel_dim
        self.samples_per_frame, self.reach = config.samples_per_frame, reach_of(config)
        self._sizes = window_sizes(self.reach)

    def stream(self) -> MelBuffer:
        return MelBuffer(torch.empty(0, self._mel_dim))

    def advance(
        self, stream: MelBuffer, finished: Tensor, provisional: Tensor | None
    ) -> Work[tuple[Tensor, int]]:
        start, stream.mel = stream.settled, torch.cat([stream.mel, finished])
        stream.settled = max(0, len(stream.mel) - self.reach)
        mel = stream.mel if provisional is None else torch.cat([stream.mel, provisional])
        samples = yield from self._samples(mel, start, stream.settled if provisional is None else len(mel))
        return samples, (stream.settled - start) * self.samples_per_frame

    def finish(self, stream: MelBuffer) -> Work[Tensor]:
        return (yield from self._samples(stream.mel, stream.settled, len(stream.mel)))

    def pack(self, items: Sequence[tuple[Tensor, slice]]) -> GraphCall:
        ((window, kept),) = items
        return GraphCall(bucket_name(len(window)), (window,), rows=(kept.stop,))

    def unpack(self, items: Sequence[tuple[Tensor, slice]], outputs: Outputs) -> list[Tensor]:
        return [outputs[0][kept].flatten() for _, kept in items]

    def _samples(self, mel: Tensor, start: int, end: int) -> Work[Tensor]:
        """The samples of the frames from `start` to `end`, in an utterance that is just `mel`."""
        pieces, sizes = [torch.empty(0)], [size for size in self._sizes if size <= len(mel)]
        while start < end:
            first, last = max(0, start - self.reach), min(len(mel), end + self.reach)
            size = next((size for size in sizes if size >= last - first), sizes[-1])
            first = min(first, len(mel) - size)
            # Frames near a window's end come out wrong, unless the utterance ends there too.
            stop = end if first + size >= last else first + size - self.reach
            if stop <= start:
                raise ValueError(f"no window suits an utterance of {len(mel)} frames")
            pieces.append((yield Call(self, (mel[first : first + size], slice(start - first, stop - first)))))
            start = stop
        return torch.cat(pieces)
