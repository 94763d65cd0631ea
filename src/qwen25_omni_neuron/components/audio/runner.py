"""The audio encoder's host side: cut a clip into chunks, and deal them into calls."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import Graph
from qwen25_omni_neuron.checkpoint.config import AudioConfig
from qwen25_omni_neuron.checkpoint.tensors import Tensors
from qwen25_omni_neuron.components.audio.graph import bucket_name
from qwen25_omni_neuron.components.calls import Steps
from qwen25_omni_neuron.components.settings import Settings
from qwen25_omni_neuron.inputs.types import Sound


class AudioRunner:
    def __init__(self, graph: Graph, config: AudioConfig, settings: Settings, tensors: Tensors) -> None:
        self.graph, self.chunk_frames = graph, config.chunk_frames
        self.buckets, self.dtype = settings.buckets.audio, settings.dtype_of("audio")

    def encode(self, sound: Sound) -> Steps[Tensor]:
        """One embedding for each four frames."""
        embeddings = []
        for features in sound.features.split(max(self.buckets) * self.chunk_frames):
            yield
            embeddings.append(self._call(features))
        return torch.cat(embeddings)

    def _call(self, features: Tensor) -> Tensor:
        frames = len(features)
        chunks = min(bucket for bucket in self.buckets if bucket * self.chunk_frames >= frames)
        room = chunks * self.chunk_frames
        padded = F.pad(features.to(self.dtype), (0, 0, 0, room - frames)).unflatten(0, (chunks, -1))
        present = (torch.arange(room) < frames).int().view(chunks, -1)
        (embeddings,) = self.graph(bucket_name(chunks), padded, present)
        return embeddings.flatten(0, 1)[: (frames + 1) // 4]
