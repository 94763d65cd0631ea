"""The mel of a speech whose codes are still arriving: the whole solver on one stretch, then on the next.

This approximates. A stretch's last block cannot see the block after it, and the solver carries that small
error backwards a little at each evaluation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.voices import Voice
from qwen25_omni_neuron.components.calls import Steps
from qwen25_omni_neuron.components.dit.runner import DitRunner
from qwen25_omni_neuron.components.dit.schedule import stretches
from qwen25_omni_neuron.components.dit.tiling import whole_tiles


@dataclass(frozen=True)
class MelPiece:
    """The next frames of the mel spectrogram."""

    finished: Tensor
    provisional: Tensor | None = None  # a guess at the frames that follow
    awaited: int = 0  # the listener needs the sound up to this frame of the speech, if only as a preview


def cross_fade(old: Tensor, new: Tensor) -> Tensor:
    """Returns `new`, with its start faded in from `old`."""
    share = torch.linspace(0, 1, len(old) + 2)[1:-1].view(-1, *[1] * (old.ndim - 1))
    length = min(len(old), len(new))
    return torch.cat([old[:length].lerp(new[:length], share[:length]), new[length:]])


class MelStream:
    """Turns one speech's codes into mel frames, a stretch at a time."""

    def __init__(
        self,
        runner: DitRunner,
        voice: Voice,
        noise: torch.Generator,
        quality: str,
        text_tokens: Callable[[], int],
    ) -> None:
        """`text_tokens` counts the tokens that the Talker can read so far. It reads one for each code."""

        def text_covers(blocks: int) -> bool:
            return text_tokens() >= blocks * runner.codes_in_a_block

        self.finished_frames = 0
        self._runner, self._voice, self._generator = runner, voice, noise
        self._block = runner.config.block_size
        self._stretches = stretches(quality, runner.sizes, runner.look_ahead, self._block, text_covers)
        self._stretch = next(self._stretches)
        self._noise = self._provisional = torch.empty(0, runner.config.mel_dim)
        self._edges: list[Tensor] | None = None  # what the last stretch left for this one, for each step

    @property
    def codes_wanted(self) -> int:
        """How many codes, from the start of the speech, the next stretch needs."""
        return self._stretch.end * self._runner.codes_in_a_block

    def advance(self, codes: Sequence[int]) -> Steps[MelPiece]:
        """Solves the next stretch, which needs `codes_wanted` codes."""
        solved, look_ahead = self._stretch, self._runner.look_ahead
        mel, edges = yield from self._solve(codes[: self.codes_wanted], look_ahead)
        held = look_ahead * self._block if solved.lag is None else min(solved.lag, look_ahead * self._block)
        finished, self._provisional = mel.tensor_split([len(mel) - held])
        self.finished_frames += len(finished)
        self._stretch = next(self._stretches)
        follows = self._stretch.solver is solved.solver and self._stretch.start > 0
        self._edges = edges if follows else None
        awaited = 0 if solved.lag is None else solved.end * self._block - solved.lag
        return MelPiece(finished, self._provisional, awaited)

    def finish(self, codes: Sequence[int]) -> Steps[MelPiece]:
        """Solves the rest, once the speech has ended short of `codes_wanted`."""
        if len(codes) * self._runner.config.repeats == self.finished_frames:
            return MelPiece(self._provisional)
        return MelPiece((yield from self._solve(codes, look_ahead=0))[0])

    def _solve(self, codes: Sequence[int], look_ahead: int) -> Steps[tuple[Tensor, list[Tensor]]]:
        """The frames after `finished_frames`, and the edges that the block before the `look_ahead` leaves."""
        runner, start = self._runner, self._stretch.start
        drawn = len(self._noise) // runner.config.repeats
        self._noise = torch.cat([self._noise, runner.draw_noise(len(codes) - drawn, self._generator)])
        blocks = -(-len(codes) // runner.codes_in_a_block) - start
        *tiles, last = whole_tiles(blocks, runner.sizes, runner.look_ahead, start)
        tiles.append(replace(last, finished=max(1, last.size - look_ahead)))
        mel, edges = yield from runner.solve(
            [runner.prepare(tile, codes, self._voice) for tile in tiles],
            self._stretch.solver,
            self._noise[start * self._block :],
            self._edges,
        )
        # Frames that have been sent and are now solved again come out differently, which would leave a step.
        if again := self.finished_frames - start * self._block:
            mel = cross_fade(self._provisional, mel[again:])
        return mel, edges
