"""The mel of a speech whose codes are still arriving: the whole solver on one chunk, then on the next.

This approximates. A chunk's last block cannot see the block after it, and the solver carries that small
error backwards a little at each evaluation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.voices import Voice
from qwen25_omni_neuron.components.calls import Work
from qwen25_omni_neuron.components.dit.context import ContextLease
from qwen25_omni_neuron.components.dit.runner import DitRunner
from qwen25_omni_neuron.components.dit.schedule import Chunk, chunks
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
    """Turns one speech's codes into mel frames, a chunk at a time. Close it to free its slot."""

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
        self._chunks = chunks(quality, runner.sizes, runner.look_ahead, self._block, text_covers)
        self._chunk = next(self._chunks)
        self._noise = self._provisional = torch.empty(0, runner.config.mel_dim)
        self._lease = ContextLease(runner.context_slots)
        self._earlier: list[Chunk] = []  # the chunks that made the next chunk's left context, in order

    @property
    def codes_wanted(self) -> int:
        """How many codes, from the start of the speech, the next chunk needs."""
        return self._chunk.end * self._runner.codes_in_a_block

    def advance(self, codes: Sequence[int]) -> Work[MelPiece]:
        """Solves the next chunk, which needs `codes_wanted` codes."""
        solved, look_ahead = self._chunk, self._runner.look_ahead
        mel = yield from self._solve(codes[: self.codes_wanted], look_ahead)
        finished, self._provisional = mel.tensor_split(
            [len(mel) - solved.unfinished(look_ahead * self._block)]
        )
        self.finished_frames += len(finished)
        self._chunk = next(self._chunks)
        follows = self._chunk.solver is solved.solver and self._chunk.start > 0
        self._earlier = [*self._earlier, solved] if follows else []
        awaited = 0 if solved.lag is None else solved.end * self._block - solved.lag
        return MelPiece(finished, self._provisional, awaited)

    def finish(self, codes: Sequence[int]) -> Work[MelPiece]:
        """Solves the rest, once the speech has ended short of `codes_wanted`."""
        if len(codes) * self._runner.config.repeats == self.finished_frames:
            return MelPiece(self._provisional)
        return MelPiece((yield from self._solve(codes, look_ahead=0)))

    def pause(self) -> None:
        """Says that the next chunk may be long in coming. Another speech may then take this one's slot."""
        self._lease.pause()

    def close(self) -> None:
        """Frees the slot that holds its left context."""
        self._lease.close()

    def _solve(self, codes: Sequence[int], look_ahead: int) -> Work[Tensor]:
        """Returns the frames after `finished_frames`."""
        runner = self._runner
        drawn = len(self._noise) // runner.config.repeats
        self._noise = torch.cat([self._noise, runner.draw_noise(len(codes) - drawn, self._generator)])
        if not (yield from self._lease.hold()):
            # Its slot was taken during a pause. The same codes and noise give the same left context again.
            for index, earlier in enumerate(self._earlier):
                its_codes = codes[: earlier.end * runner.codes_in_a_block]
                yield from self._run(earlier, its_codes, runner.look_ahead, has_context=index > 0)
        mel = yield from self._run(self._chunk, codes, look_ahead, has_context=bool(self._earlier))
        # Frames that have been sent and are now solved again come out differently, which would leave a step.
        if again := self.finished_frames - self._chunk.start * self._block:
            mel = cross_fade(self._provisional, mel[again:])
        return mel

    def _run(self, chunk: Chunk, codes: Sequence[int], look_ahead: int, has_context: bool) -> Work[Tensor]:
        """Solves from the chunk's start to the end of `codes`. The next begins at the `look_ahead`."""
        runner, start = self._runner, chunk.start
        blocks = -(-len(codes) // runner.codes_in_a_block) - start
        *tiles, last = whole_tiles(blocks, runner.sizes, runner.look_ahead, start)
        tiles.append(replace(last, finished=max(1, last.size - look_ahead)))
        prepared = [runner.prepare(tile, codes, self._voice) for tile in tiles]
        noise = self._noise[start * self._block : len(codes) * runner.config.repeats]
        return (yield from runner.solve(prepared, chunk.solver, noise, self._lease.first_row, has_context))
