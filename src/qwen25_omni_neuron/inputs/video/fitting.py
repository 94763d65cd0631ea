"""Cheaper and cheaper ways to sample a video whose default sampling overflows the context."""

from dataclasses import replace
from typing import NamedTuple

from qwen25_omni_neuron.inputs.image.sizes import SIZE_OPTIONS
from qwen25_omni_neuron.inputs.messages.parsing import Item
from qwen25_omni_neuron.inputs.video.sampling import FRAME_OPTIONS


class Step(NamedTuple):
    frames: int
    pair_tokens: int


# Detail goes first, down to Qwen's floor, then frames, then the floor itself. The steps are coarse so that
# a follow-up turn, with a little less room, usually gets the same frames and can reuse its cache.
STEPS = (
    *(Step(768, tokens) for tokens in (512, 384, 256, 192, 128)),
    *(Step(frames, 128) for frames in (512, 384, 256, 192, 128, 96, 64, 48, 32, 24, 16)),
    *(Step(frames, 64) for frames in (16, 12, 8, 6, 4)),
    Step(4, 32),
)


def left_at_default(item: Item) -> bool:
    return item.options.keys().isdisjoint(FRAME_OPTIONS)


def at_step(item: Item, step: Step, token_side: int) -> Item:
    """The item with the options that a user could have given. A size that they did give stays."""
    options = {**item.options, "max_frames": step.frames}
    if item.options.keys().isdisjoint(SIZE_OPTIONS):
        options["max_pixels"] = step.pair_tokens * token_side**2
    return replace(item, options=options)
