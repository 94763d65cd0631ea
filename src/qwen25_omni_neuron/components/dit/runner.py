"""The DiT's host side: the voice, the noise, and the solver run over tiles."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import Graph
from qwen25_omni_neuron.checkpoint.config import DitConfig
from qwen25_omni_neuron.checkpoint.tensors import Tensors
from qwen25_omni_neuron.checkpoint.voices import Voice
from qwen25_omni_neuron.components.calls import Call, Runner, Steps
from qwen25_omni_neuron.components.dit.graph import bucket_name, edges_shape
from qwen25_omni_neuron.components.dit.solver import Solver
from qwen25_omni_neuron.components.dit.speaker import SpeakerEncoder
from qwen25_omni_neuron.components.dit.tiling import Tile, whole_tiles
from qwen25_omni_neuron.components.dit.weights import host_weights
from qwen25_omni_neuron.components.protocol import Settings
from qwen25_omni_neuron.layers import rotary


@dataclass(frozen=True)
class PreparedTile:
    """The inputs of a tile that no evaluation changes."""

    bucket: str
    frames: slice  # of the whole speech, without padding
    padding: int
    finished_frames: int
    codes: Tensor
    speaker: Tensor
    cos: Tensor
    sin: Tensor
    present: Tensor
    last_finished: Tensor


class DitRunner(Runner):
    """Solves for the mel spectrogram of speech codes. An item is one evaluation of one tile."""

    def __init__(self, graph: Graph, config: DitConfig, settings: Settings, tensors: Tensors) -> None:
        self.graph, self.config, self.sizes = graph, config, settings.buckets.dit
        self.look_ahead = len(config.look_ahead_layers)
        self.codes_in_a_block = config.block_size // config.repeats
        self._no_edges = torch.zeros(edges_shape(config))
        self._weights = dict(host_weights(config, tensors))
        self.frequencies = self._weights["frequencies"]
        self._speakers: dict[str, Tensor] = {}

    def mel(
        self, codes: Sequence[int], voice: Voice, noise: torch.Generator, solver: Solver
    ) -> Steps[Tensor]:
        """Solves for the whole speech's [frames, mels]. Every tile takes part in each evaluation."""
        noisy, tiles = self.draw_noise(len(codes), noise), self.prepare_whole(codes, voice)

        def velocity(time: int, state: Tensor) -> Steps[Tensor]:
            return (yield from self.velocity(tiles, time, state))[0]

        return (yield from solver(velocity, noisy)) if codes else noisy

    def draw_noise(self, codes: int, generator: torch.Generator) -> Tensor:
        """Draws noise for codes. PyTorch draws 16 at a time, so pieces equal the reference's one draw."""
        return torch.randn(codes * self.config.repeats, self.config.mel_dim, generator=generator)

    def velocity(
        self, tiles: Sequence[PreparedTile], time: int, state: Tensor, edges: Tensor | None = None
    ) -> Steps[tuple[Tensor, Tensor]]:
        """One evaluation over consecutive tiles, and the edges that the last one leaves.

        `state` begins with the first tile. Only the last tile's look-ahead is in the result.
        """
        edges, parts, first = self._no_edges if edges is None else edges, [], tiles[0].frames.start
        for tile in tiles:
            own = state[tile.frames.start - first : tile.frames.stop - first]
            part, edges = yield Call(self, (tile, time, own, edges))
            parts.append(part if tile is tiles[-1] else part[: tile.finished_frames])
        return torch.cat(parts), edges

    def run(self, items: Sequence[tuple[PreparedTile, int, Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        ((tile, time, state, edges),) = items
        velocity, edges = self.graph(
            tile.bucket,
            F.pad(state, (0, 0, 0, tile.padding)),
            tile.codes,
            tile.speaker,
            torch.tensor([time], dtype=torch.int32),
            tile.cos,
            tile.sin,
            tile.present,
            edges,
            tile.last_finished,
        )
        return [(velocity[: len(state)], edges)]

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
            bucket=bucket_name(tile.size),
            frames=slice(first, first + frames),
            padding=tile.size * block - frames,
            finished_frames=min(frames, tile.finished * block),
            codes=F.pad(torch.tensor(own, dtype=torch.int32), (0, tile.size * per_block - len(own))),
            speaker=self._speaker(voice),
            cos=cos,
            sin=sin,
            present=((frame >= 0) & (frame < first + frames)).int(),
            last_finished=torch.tensor([tile.finished - 1], dtype=torch.int32),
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
