"""3-D rotary positions (time, height, width), counted from the start of one item."""

from itertools import zip_longest

import torch
from torch import Tensor


def in_line(tokens: int) -> Tensor:
    """Text and sound: one step a token, the same on all axes."""
    return torch.arange(tokens).expand(3, -1)


def on_grid(grid: tuple[int, int, int], seconds_per_pair: float, steps_per_second: int) -> Tensor:
    """Pictures. `grid` counts frame pairs, and the rows and columns of tokens in each."""
    pairs, rows, columns = grid
    # The reference truncates a float32 product, taken in this order.
    times = torch.arange(pairs) * torch.tensor(seconds_per_pair, dtype=torch.float32) * steps_per_second
    axes = torch.meshgrid(times.long(), torch.arange(rows), torch.arange(columns), indexing="ij")
    return torch.stack(axes).flatten(1)


def interleave(video_times: Tensor, sound_tokens: int, chunk_steps: int) -> list[Tensor]:
    """Alternating chunks of video and sound, as indices into the video's tokens and then the sound's."""
    video = torch.arange(len(video_times)).tensor_split(_chunk_starts(video_times, chunk_steps))
    sound = (len(video_times) + torch.arange(sound_tokens)).split(chunk_steps)
    return [chunk for pair in zip_longest(video, sound) for chunk in pair if chunk is not None]


def _chunk_starts(times: Tensor, chunk_steps: int) -> list[int]:
    """A token opens at most one chunk, so, as in the reference, sparse frames leave chunks of one token."""
    starts: list[int] = []
    for index, time in enumerate(times.tolist()):
        if time >= (len(starts) + 1) * chunk_steps:
            starts.append(index)
    return starts
