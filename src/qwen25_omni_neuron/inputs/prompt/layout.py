"""Expands each item's placeholder into its tokens, and gives every token its position."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.config import PromptConfig
from qwen25_omni_neuron.inputs.types import Modality


@dataclass(frozen=True)
class Extent:
    """An item's size in tokens, and the timing of its frames."""

    modality: Modality
    grid: tuple[int, int, int] = (0, 0, 0)  # frame pairs, and the rows and columns of tokens in each
    seconds_per_pair: float = 0.0
    sound_tokens: int = 0
    pair_seconds: tuple[float, ...] = ()  # each pair's own time, for a live video, which has no steady rate

    @property
    def interleaved(self) -> bool:
        """Whether it is a video with sound, whose two kinds of token alternate."""
        return self.modality == "video" and self.sound_tokens > 0

    @property
    def picture_tokens(self) -> int:
        """How many tokens the vision encoder makes of it."""
        return math.prod(self.grid)

    @property
    def tokens(self) -> int:
        """How many tokens replace its placeholder. A sound track adds its own two markers."""
        return self.picture_tokens + self.sound_tokens + 2 * self.interleaved

    def pair_times(self, dtype: torch.dtype) -> Tensor:
        """The second at which each pair of frames begins."""
        if self.pair_seconds:
            return torch.tensor(self.pair_seconds, dtype=dtype)
        return torch.arange(self.grid[0]) * torch.tensor(self.seconds_per_pair, dtype=dtype)


@dataclass(frozen=True)
class _Run:
    token_ids: Tensor
    positions: Tensor  # counted from the run's start
    advance: int  # where the next run starts


@dataclass(frozen=True)
class Layout:
    """Lays out a prompt's tokens and their rotary positions (time, height, width), as transformers does."""

    config: PromptConfig
    placeholders: dict[Modality, int]
    audio_markers: tuple[int, int]

    def expand(self, template_ids: list[int], extents: Iterable[Extent]) -> tuple[Tensor, Tensor]:
        """Returns the prompt's token ids [tokens] and positions [3, tokens]."""
        ids = torch.tensor(template_ids, dtype=torch.int64)
        slots = [row for row, index in enumerate(template_ids) if index in self.placeholders.values()]
        runs, done = [], 0
        for slot, extent in zip(slots, extents, strict=True):
            item = self._interleaved(extent) if extent.interleaved else self._item(extent)
            runs += [_text(ids[done:slot]), item]
            done = slot + 1
        runs.append(_text(ids[done:]))

        positions, start = [], 0
        for run in runs:
            positions.append(run.positions + start)
            start += run.advance
        return torch.cat([run.token_ids for run in runs]), torch.cat(positions, dim=1)

    def _item(self, extent: Extent) -> _Run:
        positions = _in_line(extent.sound_tokens) if extent.modality == "audio" else self._on_grid(extent)
        ids = torch.full((extent.tokens,), self.placeholders[extent.modality])
        return _Run(ids, positions, int(positions.max()) + 1)

    def _interleaved(self, extent: Extent) -> _Run:
        steps = self.config.position_id_per_seconds
        chunk_steps = int(steps * self.config.seconds_per_chunk)
        video = self._on_grid(extent)
        both = torch.cat([video, _in_line(extent.sound_tokens)], dim=1)
        chunks = _interleave(video[0], extent, chunk_steps)
        # What follows starts after the last chunk, though an earlier one may reach further.
        end = int(both[:, chunks[-1]].max()) + 1

        # The reference orders the ids by float64 times and the positions by float32 ones. For a frame on
        # a chunk's edge the two can disagree, and we follow each.
        _, rows, columns = extent.grid
        times = (extent.pair_times(torch.float64) * steps).repeat_interleave(rows * columns)
        order = torch.cat(_interleave(times, extent, chunk_steps))
        ids = torch.where(order < video.shape[1], self.placeholders["video"], self.placeholders["audio"])

        # Each audio marker shares its position with the vision marker beside it.
        opening, closing = torch.tensor(self.audio_markers).split(1)
        positions = [torch.full((3, 1), -1), both[:, torch.cat(chunks)], torch.full((3, 1), end)]
        return _Run(torch.cat([opening, ids, closing]), torch.cat(positions, dim=1), end)

    def _on_grid(self, extent: Extent) -> Tensor:
        """The positions of a picture's or a video's tokens: their time, row and column."""
        _, rows, columns = extent.grid
        # The reference truncates a float32 product, taken in this order.
        times = (extent.pair_times(torch.float32) * self.config.position_id_per_seconds).long()
        axes = torch.meshgrid(times, torch.arange(rows), torch.arange(columns), indexing="ij")
        return torch.stack(axes).flatten(1)


def _text(ids: Tensor) -> _Run:
    return _Run(ids, _in_line(len(ids)), len(ids))


def _in_line(tokens: int) -> Tensor:
    """The positions of text or sound: one step a token, the same on all three axes."""
    return torch.arange(tokens).expand(3, -1)


def _interleave(video_times: Tensor, extent: Extent, chunk_steps: int) -> list[Tensor]:
    """Alternating chunks of video and sound, as indices into the video's tokens and then the sound's."""
    if extent.pair_seconds:  # where nothing moved, a chunk has no frame
        edges = torch.arange(0, int(video_times[-1]) + 1, chunk_steps)[1:]
        starts = torch.searchsorted(video_times.contiguous(), edges).tolist()
    else:
        starts = _chunk_starts(video_times, chunk_steps)
    video = torch.arange(len(video_times)).tensor_split(starts)
    sound = (len(video_times) + torch.arange(extent.sound_tokens)).split(chunk_steps)
    return [chunk for pair in zip_longest(video, sound) for chunk in pair if chunk is not None]


def _chunk_starts(times: Tensor, chunk_steps: int) -> list[int]:
    """The index of the token that starts each chunk of a video, after the first chunk.

    A token opens at most one chunk, so, as in the reference, sparse frames leave chunks of one token.
    """
    starts: list[int] = []
    for index, time in enumerate(times.tolist()):
        if time >= (len(starts) + 1) * chunk_steps:
            starts.append(index)
    return starts
