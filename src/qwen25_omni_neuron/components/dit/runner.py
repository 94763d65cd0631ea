"""The DiT's host side: the voice, the noise, and the solver run over tiles."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import Graph, GraphCall, Outputs
from qwen25_omni_neuron.checkpoint.config import DitConfig
from qwen25_omni_neuron.checkpoint.tensors import Tensors
from qwen25_omni_neuron.checkpoint.voices import Voice
from qwen25_omni_neuron.components.calls import Call, Work
from qwen25_omni_neuron.components.dit.buckets import DitBucket, dit_buckets, smallest
from qwen25_omni_neuron.components.dit.context import SPARE_ROW, ContextLease, ContextSlots
from qwen25_omni_neuron.components.dit.graph import ROTARY_BLOCKS
from qwen25_omni_neuron.components.dit.solver import Solver, SolverStep, evaluation
from qwen25_omni_neuron.components.dit.speaker import SpeakerEncoder
from qwen25_omni_neuron.components.dit.tiling import Tile, whole_tiles
from qwen25_omni_neuron.components.dit.weights import host_weights
from qwen25_omni_neuron.components.graph_runner import GraphRunner
from qwen25_omni_neuron.components.protocol import Settings


@dataclass(frozen=True)
class PreparedTile:
    """The inputs of a tile that no evaluation changes."""

    blocks: int
    finished: int
    frames: slice  # of the whole speech, without padding
    codes: list[int]
    speaker: Tensor


@dataclass(frozen=True)
class TileStep:
    """One request's part in a call."""

    tile: PreparedTile
    step: SolverStep
    state: Tensor
    context_row: int  # of its first evaluation. It leaves the next tile's left context from there on.
    has_context: bool  # whether the tile before has left one in those rows


class DitRunner(GraphRunner):
    """Solves for the mel spectrogram of speech codes. An item is a `TileStep`."""

    def __init__(self, graph: Graph, config: DitConfig, settings: Settings, tensors: Tensors) -> None:
        self.graph, self.config, self.buckets = graph, config, dit_buckets(settings.buckets)
        self.look_ahead = len(config.look_ahead_layers)
        self.codes_in_a_block = config.block_size // config.repeats
        self.context_slots = ContextSlots()
        self._weights = dict(host_weights(config, tensors))
        self._speakers: dict[str, Tensor] = {}

    @property
    def sizes(self) -> list[int]:
        """The lengths, in blocks, that a speech is cut into."""
        return [each.blocks for each in self.buckets if each.evaluations == 1]

    def mel(self, codes: Sequence[int], voice: Voice, noise: torch.Generator, solver: Solver) -> Work[Tensor]:
        """Solves for the whole speech's [frames, mels], exactly."""
        noisy = self.draw_noise(len(codes), noise)
        if not codes:
            return noisy
        with closing(ContextLease(self.context_slots)) as lease:
            yield from lease.hold()
            return (yield from self.solve(self.prepare_whole(codes, voice), solver, noisy, lease.first_row))

    def draw_noise(self, codes: int, generator: torch.Generator) -> Tensor:
        """Draws noise for codes. PyTorch draws 16 at a time, so pieces equal the reference's one draw."""
        return torch.randn(codes * self.config.repeats, self.config.mel_dim, generator=generator)

    def solve(
        self,
        tiles: Sequence[PreparedTile],
        solver: Solver,
        state: Tensor,
        row: int,
        has_context: bool = False,
    ) -> Work[Tensor]:
        """Runs a solver on consecutive tiles. It uses the store of left contexts from `row` on."""
        for step in solver:
            state = state + (yield from self.change(tiles, step, state, row, has_context))
            row += len(step.times)
        return state

    def change(
        self,
        tiles: Sequence[PreparedTile],
        step: SolverStep,
        state: Tensor,
        row: int,
        has_context: bool = False,
    ) -> Work[Tensor]:
        """Returns one step's change to `state`, which begins with the first tile."""
        if len(tiles) == 1 and self._takes_one_call(tiles[0], step):
            return (yield Call(self, TileStep(tiles[0], step, state, row, has_context)))
        # A tile's look-ahead comes from the next tile, so all of them take part in each evaluation.
        change, velocities = torch.zeros_like(state), []
        for index, time in enumerate(step.times):
            velocities.append(
                (yield from self._velocity(tiles, time, state + change, row + index, has_context))
            )
            change = torch.tensordot(step.weights[index, : index + 1], torch.stack(velocities), 1)
        return change

    def _velocity(
        self, tiles: Sequence[PreparedTile], time: int, state: Tensor, row: int, has_context: bool
    ) -> Work[Tensor]:
        parts, first = list[Tensor](), tiles[0].frames.start
        for tile in tiles:
            own = state[tile.frames.start - first : tile.frames.stop - first]
            part = yield Call(self, TileStep(tile, evaluation(time), own, row, has_context or bool(parts)))
            parts.append(part if tile is tiles[-1] else part[: tile.finished * self.config.block_size])
        return torch.cat(parts)

    def _takes_one_call(self, tile: PreparedTile, step: SolverStep) -> bool:
        whole, single = (smallest(self.buckets, [tile.blocks], count) for count in (len(step.times), 1))
        return bool(whole and single and whole.blocks <= single.blocks)

    def fits(self, items: Sequence[TileStep]) -> bool:
        """Whether one call holds the tiles and, with its padding, costs no more than separate calls."""
        if len({len(item.step.times) for item in items}) > 1 or not (shared := self._smallest(items)):
            return False
        return shared.cost <= sum(self._bucket([item]).cost for item in items)

    def bucket(self, items: Sequence[TileStep]) -> str:
        """The name of the graph that these items would take."""
        return self._bucket(items).name

    def work(self, items: Sequence[TileStep]) -> tuple[str, int, int]:
        bucket = self._bucket(items)
        return "tile", bucket.blocks, bucket.evaluations

    def _smallest(self, items: Sequence[TileStep]) -> DitBucket | None:
        return smallest(self.buckets, [item.tile.blocks for item in items], len(items[0].step.times))

    def _bucket(self, items: Sequence[TileStep]) -> DitBucket:
        bucket = self._smallest(items)
        assert bucket is not None
        return bucket

    def pack(self, items: Sequence[TileStep]) -> GraphCall:
        bucket, config = self._bucket(items), self.config
        blocks, tiles, evaluations, size = bucket.blocks, bucket.tiles, bucket.evaluations, config.block_size
        state = np.zeros((blocks, size, config.mel_dim), np.float32)
        codes, numbers = np.zeros((blocks, self.codes_in_a_block), np.int32), np.zeros(blocks, np.int32)
        positions, present = np.zeros(blocks + tiles, np.int32), np.zeros((blocks + tiles, size), np.int32)
        speakers = np.zeros((tiles, 2, config.hidden_size), np.float32)
        times, last_finished = np.zeros((tiles, evaluations), np.int32), np.zeros(tiles, np.int32)
        weights = np.zeros((tiles, evaluations, evaluations), np.float32)
        rows = np.full((tiles, evaluations), SPARE_ROW, np.int32)
        *starts, end = _starts(items)
        for number, (item, start) in enumerate(zip(items, starts, strict=True)):
            # A device checks no index, so a wrong one would silently write into another speech's context.
            if not 0 <= item.context_row <= SPARE_ROW - evaluations:
                raise IndexError(f"row {item.context_row} is outside the store of left contexts")
            # The tables begin a block early. Only distances count, so a long speech goes through them again.
            tile = item.tile
            before = tile.frames.start // size % (ROTARY_BLOCKS - tile.blocks)
            state[start:].reshape(-1, config.mel_dim)[: len(item.state)] = item.state.numpy()
            codes[start:].reshape(-1)[: len(tile.codes)] = tile.codes
            numbers[start:] = number  # padding joins the last tile
            positions[start : start + tile.blocks] = np.arange(tile.blocks) + before + 1
            present[start:].reshape(-1)[: tile.frames.stop - tile.frames.start] = 1
            positions[blocks + number], present[blocks + number] = before, item.has_context
            speakers[number], weights[number] = tile.speaker.numpy(), item.step.weights.numpy()
            times[number], rows[number] = item.step.times, item.context_row + np.arange(evaluations)
            last_finished[number] = start + tile.finished - 1
        inputs = state, codes, numbers, positions, present, speakers, times, weights, rows, last_finished
        return GraphCall(bucket.name, tuple(map(torch.from_numpy, inputs)), rows=(end,))

    def unpack(self, items: Sequence[TileStep], outputs: Outputs) -> list[Tensor]:
        placed = zip(_starts(items), items, strict=False)
        return [outputs[0][start:].flatten(0, 1)[: len(item.state)] for start, item in placed]

    def prepare_whole(self, codes: Sequence[int], voice: Voice) -> list[PreparedTile]:
        """Cuts a finished speech into tiles, and prepares each."""
        blocks = -(-len(codes) // self.codes_in_a_block)
        return [self.prepare(tile, codes, voice) for tile in whole_tiles(blocks, self.sizes, self.look_ahead)]

    def prepare(self, tile: Tile, codes: Sequence[int], voice: Voice) -> PreparedTile:
        """Makes a tile's fixed inputs. `codes` begins at the start of the speech."""
        block, per_block = self.config.block_size, self.codes_in_a_block
        own = list(codes[tile.start * per_block : (tile.start + tile.size) * per_block])
        if not all(0 <= code < self.config.num_codes for code in own):
            raise IndexError(f"the DiT knows codes below {self.config.num_codes} only")
        if tile.size >= ROTARY_BLOCKS:
            raise IndexError(f"the DiT knows the positions of {ROTARY_BLOCKS - 1} blocks only")
        frames = slice(tile.start * block, tile.start * block + len(own) * self.config.repeats)
        return PreparedTile(tile.size, tile.finished, frames, own, self._speaker(voice))

    def _speaker(self, voice: Voice) -> Tensor:
        """The voice's share of the input projection: a row for the voice, and an unguided one for zeros."""
        if voice.name not in self._speakers:
            mel = torch.cat([voice.reference_mel, torch.zeros_like(voice.reference_mel)])
            embedding = torch.cat([voice.embedding, torch.zeros_like(voice.embedding)])
            features = torch.cat([SpeakerEncoder(self.config, self._weights)(mel), embedding], dim=1)
            self._speakers[voice.name] = F.linear(
                features, self._weights["voice.weight"], self._weights["voice.bias"]
            )
        return self._speakers[voice.name]


def _starts(items: Sequence[TileStep]) -> list[int]:
    """The block at which each tile begins in a call, and then the call's end."""
    return [0, *accumulate(item.tile.blocks for item in items)]
