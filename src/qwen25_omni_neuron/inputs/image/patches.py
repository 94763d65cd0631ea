"""Scales pictures and cuts them into patches, to the same values as transformers' processors.

Those processors need torchvision, whose every release requires one exact build of PyTorch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen25_omni_neuron.checkpoint.config import VisionConfig
from qwen25_omni_neuron.inputs.image.sizes import Size
from qwen25_omni_neuron.inputs.types import Pictures


def resize(frames: Tensor, size: Size) -> Tensor:
    """Scales [frames, 3, height, width] bicubically, in the frames' own dtype."""
    if frames.shape[-2:] == size:
        return frames
    return F.interpolate(frames, size, mode="bicubic", antialias=True)


@dataclass(frozen=True)
class Patcher:
    """Normalises frames and lays them out as the vision encoder's input."""

    config: VisionConfig
    mean: Sequence[float] | float  # of each channel, on a scale of 0 to 1
    std: Sequence[float] | float

    def __call__(self, frames: Tensor) -> Pictures:
        """Takes [frames, 3, height, width] on a scale of 0 to 255. The last frame fills up its pair."""
        side, merge = self.config.patch_size, self.config.spatial_merge_size
        depth = self.config.temporal_patch_size
        mean, std = (255.0 * torch.tensor(each).view(-1, 1, 1) for each in (self.mean, self.std))
        frames = frames.float().sub(mean).div_(std)
        if missing := -len(frames) % depth:
            frames = torch.cat([frames, frames[-1:].expand(missing, -1, -1, -1)])
        count, channels, height, width = frames.shape
        pairs, rows, columns = count // depth, height // side, width // side
        cut = frames.view(pairs, depth, channels, rows // merge, merge, side, columns // merge, merge, side)
        # Patches go in merge groups. Each is (channel, frame, row, column).
        patches = cut.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(pairs * rows * columns, -1)
        return Pictures(patches, (pairs, rows, columns))
