"""The vision encoder's host side: window order, rotary tables, and frame pairs grouped into calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import Graph, GraphCall, Outputs
from qwen25_omni_neuron.checkpoint.config import FIXED_ROPE_THETA, VisionConfig
from qwen25_omni_neuron.checkpoint.tensors import Tensors
from qwen25_omni_neuron.components.calls import Call, Work
from qwen25_omni_neuron.components.graph_runner import GraphRunner
from qwen25_omni_neuron.components.protocol import Settings
from qwen25_omni_neuron.components.vision.graph import bucket_name
from qwen25_omni_neuron.inputs.types import Pictures
from qwen25_omni_neuron.layers import rotary


@dataclass(frozen=True)
class PairLayout:
    """Where one frame pair's patches lie, once every window is padded to its full size."""

    size: int  # padded patches
    places: Tensor  # [patches]
    angles: Tensor  # [patches, half the head size]


class VisionRunner(GraphRunner):
    """Encodes images and video. An item is some frame pairs, with their layout."""

    def __init__(self, graph: Graph, config: VisionConfig, settings: Settings, tensors: Tensors) -> None:
        self.graph, self.config = graph, config
        self.buckets, self.dtype = settings.buckets.vision, settings.dtype_of("vision")

    def encode(self, pictures: Pictures) -> Work[Tensor]:
        """Returns one embedding for each token, in the processor's order."""
        pairs, rows, columns = pictures.grid
        layout = self._layout(rows, columns)
        # Pairs never see each other, and attention costs the square of a call, so small calls are cheaper.
        pairs_in_a_call = self._bucket_for(layout.size) // layout.size
        embeddings = []
        for patches in pictures.patches.unflatten(0, (pairs, -1)).split(pairs_in_a_call):
            embeddings.append((yield Call(self, (patches, layout))))
        return torch.cat(embeddings)

    def fits(self, items: Sequence[tuple[Tensor, PairLayout]]) -> bool:
        """Whether the items together fit the bucket that each would have had alone."""
        sizes = [len(patches) * layout.size for patches, layout in items]
        return sum(sizes) <= self._bucket_for(min(sizes))

    def bucket(self, items: Sequence[tuple[Tensor, PairLayout]]) -> str:
        """The name of the graph that runs these items."""
        return bucket_name(self._bucket_for(sum(len(patches) * layout.size for patches, layout in items)))

    def work(self, items: Sequence[tuple[Tensor, PairLayout]]) -> tuple[str, int, int]:
        return self.bucket(items), 1, 1

    def pack(self, items: Sequence[tuple[Tensor, PairLayout]]) -> GraphCall:
        used = sum(len(patches) * layout.size for patches, layout in items)
        bucket = self._bucket_for(used)
        padded = torch.zeros(bucket, self.config.patch_values, dtype=self.dtype)
        angles = torch.zeros(bucket, self.config.head_dim // 2)
        segments = torch.zeros(bucket, dtype=torch.int32)
        for firsts, (patches, layout) in zip(_pair_starts(items), items, strict=True):
            places = firsts + layout.places
            padded[places] = patches.to(self.dtype)
            angles[places], segments[places] = layout.angles, firsts + 1
        inputs = padded, *rotary.tables(angles), segments
        return GraphCall(bucket_name(bucket), inputs, rows=(used // self.config.spatial_merge_size**2,))

    def unpack(self, items: Sequence[tuple[Tensor, PairLayout]], outputs: Outputs) -> list[Tensor]:
        group = self.config.spatial_merge_size**2
        return [
            outputs[0][(firsts + layout.places).flatten()[::group] // group]
            for firsts, (_, layout) in zip(_pair_starts(items), items, strict=True)
        ]

    def _layout(self, rows: int, columns: int) -> PairLayout:
        merge, side = self.config.spatial_merge_size, self.config.window_side
        grid = torch.stack(torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij"))
        # The processor lists the patches of each merge group together.
        row, column = grid.view(2, rows // merge, merge, columns // merge, merge).transpose(2, 3).flatten(1)
        window = row // side * -(-columns // side) + column // side
        group = row % side // merge * (side // merge) + column % side // merge
        places = window * side**2 + group * merge**2 + row % merge * merge + column % merge
        frequencies = rotary.frequencies(self.config.head_dim // 2, FIXED_ROPE_THETA)
        angles = torch.cat([row[:, None] * frequencies, column[:, None] * frequencies], dim=1)
        return PairLayout(self.config.padded_patches(rows, columns), places, angles)

    def _bucket_for(self, patches: int) -> int:
        return min(bucket for bucket in self.buckets if bucket >= patches)


def _pair_starts(items: Sequence[tuple[Tensor, PairLayout]]) -> list[Tensor]:
    """For each item, the patch at which each of its frame pairs begins in a call, as [pairs, 1]."""
    starts = accumulate((len(patches) * layout.size for patches, layout in items), initial=0)
    return [
        start + layout.size * torch.arange(len(patches), dtype=torch.int32)[:, None]
        for start, (patches, layout) in zip(starts, items, strict=False)
    ]
