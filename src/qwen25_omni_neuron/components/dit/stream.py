"""The mel of a speech whose codes are still arriving: all evaluations on one tile, then the next tile.

This approximates. A tile's last block cannot see the block after it, and the solver carries that small
error backwards a little at each evaluation.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.voices import Voice
from qwen25_omni_neuron.components.calls import Steps
from qwen25_omni_neuron.components.dit.runner import DitRunner
from qwen25_omni_neuron.components.dit.solver import Solver
from qwen25_omni_neuron.components.dit.tiling import Tile, stream_tile, whole_tiles


class MelStream:
    """Turns one speech's codes into mel frames, a tile at a time."""

    def __init__(self, runner: DitRunner, voice: Voice, noise: torch.Generator, solver: Solver) -> None:
        self.finished_frames = 0
        self._runner, self._voice, self._generator, self._solver = runner, voice, noise, solver
        self._tile = stream_tile(0, runner.sizes, runner.look_ahead)
        self._noise = torch.empty(0, runner.config.mel_dim)  # of the frames not yet finished
        self._edges: list[Tensor] = []  # what the last tile left, for each evaluation

    @property
    def codes_wanted(self) -> int:
        """How many codes, from the start of the speech, the next tile needs."""
        return (self._tile.start + self._tile.size) * self._runner.codes_in_a_block

    def advance(self, codes: Sequence[int]) -> Steps[tuple[Tensor, Tensor]]:
        """The next finished frames, and the provisional ones after them. Needs `codes_wanted` codes."""
        tile, runner = self._tile, self._runner
        mel = yield from self._solve([tile], codes[: self.codes_wanted])
        frames = tile.finished * runner.config.block_size
        self.finished_frames += frames
        self._noise = self._noise[frames:]
        self._tile = stream_tile(tile.start + tile.finished, runner.sizes, runner.look_ahead)
        return mel[:frames], mel[frames:]

    def finish(self, codes: Sequence[int]) -> Steps[Tensor]:
        """The remaining frames, once the speech has ended short of `codes_wanted`."""
        runner, start = self._runner, self._tile.start
        blocks = -(-len(codes) // runner.codes_in_a_block) - start
        if blocks == 0:
            return self._noise
        return (yield from self._solve(whole_tiles(blocks, runner.sizes, runner.look_ahead, start), codes))

    def _solve(self, tiles: list[Tile], codes: Sequence[int]) -> Steps[Tensor]:
        runner = self._runner
        drawn = (self.finished_frames + len(self._noise)) // runner.config.repeats
        self._noise = torch.cat([self._noise, runner.draw_noise(len(codes) - drawn, self._generator)])
        prepared = [runner.prepare(tile, codes, self._voice) for tile in tiles]
        inherited, self._edges = iter(self._edges), []

        def velocity(time: int, state: Tensor) -> Steps[Tensor]:
            result, edges = yield from runner.velocity(prepared, time, state, next(inherited, None))
            self._edges.append(edges)
            return result

        return (yield from self._solver(velocity, self._noise))
