"""Expands each item's placeholder into its tokens, and gives every token its position."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.config import PromptConfig
from qwen25_omni_neuron.inputs.prompt.positions import in_line, interleave, on_grid
from qwen25_omni_neuron.inputs.types import Modality


@dataclass(frozen=True)
class Extent:
    """All that the layout needs to know of an item."""

    modality: Modality
    grid: tuple[int, int, int] = (0, 0, 0)  # frame pairs, and the rows and columns of tokens in each
    seconds_per_pair: float = 0.0
    sound_tokens: int = 0

    @property
    def interleaved(self) -> bool:
        return self.modality == "video" and self.sound_tokens > 0

    @property
    def picture_tokens(self) -> int:
        return math.prod(self.grid)

    @property
    def tokens(self) -> int:
        """How many replace the placeholder. A sound track brings its own two markers."""
        return self.picture_tokens + self.sound_tokens + 2 * self.interleaved


@dataclass(frozen=True)
class _Run:
    token_ids: Tensor
    positions: Tensor  # counted from the run's start
    advance: int  # where the next run starts


@dataclass(frozen=True)
class Layout:
    config: PromptConfig
    placeholders: dict[Modality, int]
    audio_markers: tuple[int, int]

    def expand(self, template_ids: list[int], extents: Iterable[Extent]) -> tuple[Tensor, Tensor]:
        """The prompt's token ids [tokens] and positions [3, tokens]."""
        ids = torch.tensor(template_ids, dtype=torch.int64)
        slots = [row for row, index in enumerate(template_ids) if index in self.placeholders.values()]
        runs, done = [], 0
        for slot, extent in zip(slots, extents, strict=True):
            runs += [
                _text(ids[done:slot]),
                self._interleaved(extent) if extent.interleaved else self._item(extent),
            ]
            done = slot + 1
        runs.append(_text(ids[done:]))

        positions, start = [], 0
        for run in runs:
            positions.append(run.positions + start)
            start += run.advance
        return torch.cat([run.token_ids for run in runs]), torch.cat(positions, dim=1)

    def _item(self, extent: Extent) -> _Run:
        positions = in_line(extent.sound_tokens) if extent.modality == "audio" else self._on_grid(extent)
        ids = torch.full((extent.tokens,), self.placeholders[extent.modality])
        return _Run(ids, positions, int(positions.max()) + 1)

    def _interleaved(self, extent: Extent) -> _Run:
        steps = self.config.position_id_per_seconds
        chunk_steps = int(steps * self.config.seconds_per_chunk)
        video = self._on_grid(extent)
        both = torch.cat([video, in_line(extent.sound_tokens)], dim=1)
        chunks = interleave(video[0], extent.sound_tokens, chunk_steps)
        end = (
            int(both[:, chunks[-1]].max()) + 1
        )  # after the last chunk, though an earlier one may reach further

        # The reference orders the ids by float64 times and the positions by float32 ones. For a frame on
        # a chunk's edge the two can disagree, and we follow each.
        pairs, rows, columns = extent.grid
        times = torch.arange(pairs, dtype=torch.float64) * extent.seconds_per_pair * steps
        order = torch.cat(
            interleave(times.repeat_interleave(rows * columns), extent.sound_tokens, chunk_steps)
        )
        ids = torch.where(order < video.shape[1], self.placeholders["video"], self.placeholders["audio"])

        # Each audio marker shares its position with the vision marker beside it.
        opening, closing = torch.tensor(self.audio_markers).split(1)
        positions = [torch.full((3, 1), -1), both[:, torch.cat(chunks)], torch.full((3, 1), end)]
        return _Run(torch.cat([opening, ids, closing]), torch.cat(positions, dim=1), end)

    def _on_grid(self, extent: Extent) -> Tensor:
        return on_grid(extent.grid, extent.seconds_per_pair, self.config.position_id_per_seconds)


def _text(ids: Tensor) -> _Run:
    return _Run(ids, in_line(len(ids)), len(ids))
