"""The DiT's host side: the voice, the noise, and the solver run over tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import Graph
from qwen25_omni_neuron.checkpoint.config import DitConfig
from qwen25_omni_neuron.checkpoint.tensors import Tensors
from qwen25_omni_neuron.checkpoint.voices import Voice
from qwen25_omni_neuron.components.calls import Call, Runner, Steps
from qwen25_omni_neuron.components.dit.buckets import DitBucket, dit_buckets, smallest
from qwen25_omni_neuron.components.dit.solver import Solver, Step, evaluation
from qwen25_omni_neuron.components.dit.speaker import SpeakerEncoder
from qwen25_omni_neuron.components.dit.tiling import Tile, whole_tiles
from qwen25_omni_neuron.components.dit.weights import host_weights
from qwen25_omni_neuron.components.protocol import Settings
from qwen25_omni_neuron.layers import rotary


@dataclass(frozen=True)
class PreparedTile:
    """The inputs of a tile that no evaluation changes. The last three begin one block before it."""

    blocks: int
    finished: int
    frames: slice  # of the whole speech, without padding
    codes: Tensor
    speaker: Tensor
    cos: Tensor
    sin: Tensor
    present: Tensor


@dataclass(frozen=True)
class TileStep:
    """One request's part in a call."""

    tile: PreparedTile
    step: Step
    state: Tensor
    edges: Tensor | None  # None: the tile sees nothing before it


class DitRunner(Runner):
    """Solves for the mel spectrogram of speech codes. An item is a `TileStep`."""

    def __init__(self, graph: Graph, config: DitConfig, settings: Settings, tensors: Tensors) -> None:
        self.graph, self.config, self.buckets = graph, config, dit_buckets(settings.buckets)
        self.look_ahead = len(config.look_ahead_layers)
        self.codes_in_a_block = config.block_size // config.repeats
        self._dtype = settings.dtype_of("dit")
        self._weights = dict(host_weights(config, tensors))
        self.frequencies = self._weights["frequencies"]
        self._speakers: dict[str, Tensor] = {}

    @property
    def sizes(self) -> list[int]:
        """The lengths, in blocks, that a speech is cut into."""
        return [each.blocks for each in self.buckets if each.evaluations == 1]

    def mel(
        self, codes: Sequence[int], voice: Voice, noise: torch.Generator, solver: Solver
    ) -> Steps[Tensor]:
        """Solves for the whole speech's [frames, mels], exactly."""
        noisy = self.draw_noise(len(codes), noise)
        return (yield from self.solve(self.prepare_whole(codes, voice), solver, noisy))[0] if codes else noisy

    def draw_noise(self, codes: int, generator: torch.Generator) -> Tensor:
        """Draws noise for codes. PyTorch draws 16 at a time, so pieces equal the reference's one draw."""
        return torch.randn(codes * self.config.repeats, self.config.mel_dim, generator=generator)

    def solve(
        self, tiles: Sequence[PreparedTile], solver: Solver, state: Tensor, edges: list[Tensor] | None = None
    ) -> Steps[tuple[Tensor, list[Tensor]]]:
        """Runs a solver on consecutive tiles. Takes and returns edges for each of its steps."""
        left = []
        for index, step in enumerate(solver):
            change, own = yield from self.change(tiles, step, state, edges[index] if edges else None)
            state = state + change
            left.append(own)
        return state, left

    def change(
        self, tiles: Sequence[PreparedTile], step: Step, state: Tensor, edges: Tensor | None = None
    ) -> Steps[tuple[Tensor, Tensor]]:
        """One step's change to `state`, which begins with the first tile, and the last tile's edges."""
        if len(tiles) == 1 and self._takes_one_call(tiles[0], step):
            return (yield Call(self, TileStep(tiles[0], step, state, edges)))
        # A tile's look-ahead comes from the next tile, so all of them take part in each evaluation.
        change, velocities, left = torch.zeros_like(state), [], []
        for index, time in enumerate(step.times):
            inherited = None if edges is None else edges[index : index + 1]
            velocity, own = yield from self._velocity(tiles, time, state + change, inherited)
            velocities.append(velocity)
            left.append(own)
            change = torch.tensordot(step.weights[index, : index + 1], torch.stack(velocities), 1)
        return change, torch.cat(left)

    def _velocity(
        self, tiles: Sequence[PreparedTile], time: int, state: Tensor, edges: Tensor | None
    ) -> Steps[tuple[Tensor, Tensor]]:
        parts, first = [], tiles[0].frames.start
        for tile in tiles:
            own = state[tile.frames.start - first : tile.frames.stop - first]
            part, edges = yield Call(self, TileStep(tile, evaluation(time), own, edges))
            parts.append(part if tile is tiles[-1] else part[: tile.finished * self.config.block_size])
        assert edges is not None
        return torch.cat(parts), edges

    def _takes_one_call(self, tile: PreparedTile, step: Step) -> bool:
        whole, single = (smallest(self.buckets, [tile.blocks], count) for count in (len(step.times), 1))
        return bool(whole and single and whole.blocks <= single.blocks)

    def fits(self, items: Sequence[TileStep]) -> bool:
        """Tiles share a call where its padding costs no more than calls of their own would."""
        if len({len(item.step.times) for item in items}) > 1 or not (shared := self._smallest(items)):
            return False
        return shared.cost <= sum(self._bucket([item]).cost for item in items)

    def bucket(self, items: Sequence[TileStep]) -> str:
        """The name of the graph that `run` would call."""
        return self._bucket(items).name

    def _smallest(self, items: Sequence[TileStep]) -> DitBucket | None:
        return smallest(self.buckets, [item.tile.blocks for item in items], len(items[0].step.times))

    def _bucket(self, items: Sequence[TileStep]) -> DitBucket:
        bucket = self._smallest(items)
        assert bucket is not None
        return bucket

    def run(self, items: Sequence[TileStep]) -> list[tuple[Tensor, Tensor]]:
        bucket, size, tiles = self._bucket(items), self.config.block_size, [item.tile for item in items]
        starts = [0, *accumulate(tile.blocks for tile in tiles)]
        state = torch.zeros(bucket.blocks * size, self.config.mel_dim)
        numbers = torch.zeros(bucket.blocks, dtype=torch.int32)  # padding joins the last tile
        edges = torch.zeros(bucket.tiles, *bucket.edges_shape(self.config), dtype=self._dtype)
        for number, (item, start) in enumerate(zip(items, starts, strict=False)):
            state[start * size :][: len(item.state)], numbers[start:] = item.state, number
            if item.edges is not None:
                edges[number] = item.edges

        def by_tile(values: Sequence[Tensor]) -> Tensor:
            return _padded(torch.stack(list(values)), bucket.tiles)

        def by_block_then_tile(tables: Sequence[Tensor]) -> Tensor:
            blocks = _padded(torch.cat([table[1:] for table in tables]), bucket.blocks)
            return torch.cat([blocks, by_tile([table[0] for table in tables])])

        present = by_block_then_tile([tile.present for tile in tiles])
        present[[bucket.blocks + number for number, item in enumerate(items) if item.edges is None]] = 0
        last_finished = [start + tile.finished - 1 for start, tile in zip(starts, tiles, strict=False)]
        change, edges = self.graph(
            bucket.name,
            state.view(bucket.blocks, size, -1),
            _padded(torch.cat([tile.codes for tile in tiles]), bucket.blocks),
            numbers,
            by_block_then_tile([tile.cos for tile in tiles]),
            by_block_then_tile([tile.sin for tile in tiles]),
            present,
            by_tile([tile.speaker for tile in tiles]),
            _padded(torch.tensor([item.step.times for item in items], dtype=torch.int32), bucket.tiles),
            by_tile([item.step.weights for item in items]),
            edges,
            _padded(torch.tensor(last_finished, dtype=torch.int32), bucket.tiles),
        )
        # A stream keeps its edges until its next tile, and a view would keep every tile's.
        return [
            (change[start:].flatten(0, 1)[: len(item.state)], own.clone() if bucket.tiles > 1 else own)
            for item, start, own in zip(items, starts, edges, strict=False)
        ]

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
        first, frames = tile.start * block, len(own) * self.config.repeats
        frame = torch.arange(first - block, first + tile.size * block).view(-1, block)
        cos, sin = rotary.tables(frame[..., None] * self.frequencies)
        return PreparedTile(
            blocks=tile.size,
            finished=tile.finished,
            frames=slice(first, first + frames),
            codes=_padded(torch.tensor(own, dtype=torch.int32), tile.size * per_block).view(tile.size, -1),
            speaker=self._speaker(voice),
            cos=cos,
            sin=sin,
            present=(frame < first + frames).int(),
        )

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


def _padded(rows: Tensor, count: int) -> Tensor:
    return F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, count - len(rows)))
