"""The audio encoder's host side: cut a clip into chunks, and group them into calls."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import Graph, GraphCall, Outputs
from qwen25_omni_neuron.checkpoint.config import AudioConfig
from qwen25_omni_neuron.checkpoint.tensors import Tensors
from qwen25_omni_neuron.components.audio.graph import bucket_name
from qwen25_omni_neuron.components.calls import Call, Work
from qwen25_omni_neuron.components.graph_runner import GraphRunner
from qwen25_omni_neuron.components.protocol import Settings
from qwen25_omni_neuron.inputs.types import Sound


class AudioRunner(GraphRunner):
    """Encodes sound. An item is the log-mel features of as much of a clip as one call can take."""

    def __init__(self, graph: Graph, config: AudioConfig, settings: Settings, tensors: Tensors) -> None:
        self.graph, self.chunk_frames = graph, config.chunk_frames
        self.buckets, self.dtype = settings.buckets.audio, settings.dtype_of("audio")

    def encode(self, sound: Sound) -> Work[Tensor]:
        """Returns one embedding for each four frames."""
        embeddings = []
        for features in sound.features.split(max(self.buckets) * self.chunk_frames):
            embeddings.append((yield Call(self, features)))
        return torch.cat(embeddings)

    def fits(self, clips: Sequence[Tensor]) -> bool:
        """Whether the clips fit the bucket that each would have had alone, so sharing changes no result."""
        chunks = list(map(self._chunks, clips))
        return sum(chunks) <= self._bucket_for(min(chunks))

    def bucket(self, clips: Sequence[Tensor]) -> str:
        """The name of the graph that runs these clips."""
        return bucket_name(self._bucket_for(sum(map(self._chunks, clips))))

    def work(self, clips: Sequence[Tensor]) -> tuple[str, int, int]:
        return self.bucket(clips), 1, 1

    def pack(self, clips: Sequence[Tensor]) -> GraphCall:
        *starts, end = self._starts(clips)
        bucket = self._bucket_for(chunks := end // self.chunk_frames)
        padded = torch.zeros(bucket * self.chunk_frames, clips[0].shape[1], dtype=self.dtype)
        present = torch.zeros(len(padded), dtype=torch.int32)
        for start, clip in zip(starts, clips, strict=True):
            padded[start : start + len(clip)], present[start : start + len(clip)] = clip, 1
        inputs = padded.unflatten(0, (bucket, -1)), present.view(bucket, -1)
        return GraphCall(bucket_name(bucket), inputs, rows=(chunks,))

    def unpack(self, clips: Sequence[Tensor], outputs: Outputs) -> list[Tensor]:
        rows, placed = outputs[0].flatten(0, 1), zip(self._starts(clips), clips, strict=False)
        return [rows[start // 4 :][: (len(clip) + 1) // 4] for start, clip in placed]

    def _starts(self, clips: Sequence[Tensor]) -> list[int]:
        """The frame at which each clip begins in a call, and then the call's end."""
        return [0, *accumulate(self._chunks(clip) * self.chunk_frames for clip in clips)]

    def _chunks(self, clip: Tensor) -> int:
        return -(-len(clip) // self.chunk_frames)

    def _bucket_for(self, chunks: int) -> int:
        return min(bucket for bucket in self.buckets if bucket >= chunks)
