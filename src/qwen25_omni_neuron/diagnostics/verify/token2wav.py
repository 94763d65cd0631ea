"""Cases for the DiT and the vocoder."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import GraphCall
from qwen25_omni_neuron.checkpoint.config import DitConfig
from qwen25_omni_neuron.checkpoint.voices import Voice
from qwen25_omni_neuron.components.calls import complete
from qwen25_omni_neuron.components.dit import solver
from qwen25_omni_neuron.components.dit.buckets import DitBucket, dit_buckets
from qwen25_omni_neuron.components.dit.runner import TileStep
from qwen25_omni_neuron.components.dit.tiling import Tile
from qwen25_omni_neuron.diagnostics.reference import reference_mel, seeded
from qwen25_omni_neuron.diagnostics.verify.cases import Case, Outputs, pinned
from qwen25_omni_neuron.engine.model import Model

GUIDANCE = 0.5  # the default of the reference's `sample`
TYPICAL_MEL = -3  # well inside the vocoder's clamp
SOLVED_CODES = 41  # three blocks and a part, and more than one window of the vocoder


def dit_cases(model: Model, _earlier: Outputs) -> list[Case]:
    """Makes a case for each of the DiT's buckets, and one for the whole solver."""
    config, voices = model.weights.config_of("dit"), list(model.weights.voices.values())
    cases = [_bucket_case(config, bucket, voices) for bucket in dit_buckets(model.settings.buckets)]
    return [*cases, _solved(config, voices[0])]


@dataclass(frozen=True)
class _Speech:
    """One request's part in a case."""

    codes: Tensor
    state: Tensor
    voice: Voice
    step: solver.SolverStep

    def reference_change(self, dit: Any) -> Tensor:
        speaker, velocities = self.voice.embedding[:, None].expand(-1, len(self.state), -1), []
        change = torch.zeros_like(self.state)
        for time, weights in zip(solver.times()[list(self.step.times)], self.step.weights, strict=True):
            state = (self.state + change)[None]
            guided, unguided = dit(state, self.voice.reference_mel, speaker, self.codes[None], time)
            velocities.append(guided + GUIDANCE * (guided - unguided))
            change = torch.stack(velocities, -1).float() @ weights[: len(velocities)]
        return change

    def item(self, runner: Any, start: int, slot: int) -> TileStep:
        """The speech from block `start` on, as one tile."""
        blocks = -(-len(self.codes) // runner.codes_in_a_block) - start
        tile = runner.prepare(Tile(start, blocks, finished=1), self.codes.tolist(), self.voice)
        return TileStep(tile, self.step, self.state[tile.frames], slot * solver.MOST_EVALUATIONS, start > 0)


def _bucket_case(config: DitConfig, bucket: DitBucket, voices: list[Voice]) -> Case:
    """A case of one solver step, for as many speeches as a call holds.

    A fault shows far more clearly in one step than in a finished mel.
    """
    singles = [solver.evaluation(time) for time in range(solver.TIMES)]
    steps = [
        each
        for each in (*singles, *solver.RUNGE_KUTTA, *solver.EULER)
        if len(each.times) == bucket.evaluations
    ]
    speeches = []
    for index in range(bucket.blocks, bucket.blocks + bucket.tiles):
        count = bucket.blocks // bucket.tiles * config.block_size // config.repeats - 1 - index % 5
        codes = torch.randint(config.num_codes, (count,), generator=seeded(index))
        state = torch.randn(count * config.repeats, config.mel_dim, generator=seeded(index))
        speeches.append(_Speech(codes, state, voices[index % len(voices)], steps[11 * index % len(steps)]))

    def mean_velocity(changes: Iterable[Tensor]) -> Outputs:
        """Divides each change by its step's size, so that a fault in a small step shows too."""
        sizes = (each.step.weights[-1].sum() for each in speeches)
        return {"velocity": torch.cat([change / size for change, size in zip(changes, sizes, strict=True)])}

    def ours(runner: Any) -> Outputs:
        """Takes each speech's first block from one call, and the rest from a call on its left context."""
        runner = pinned(runner, buckets=[bucket])
        heads = runner.run([each.item(runner, 0, slot) for slot, each in enumerate(speeches)])
        if bucket.blocks == 1:
            return mean_velocity(heads)
        tails = runner.run([each.item(runner, 1, slot) for slot, each in enumerate(speeches)])
        pairs = zip(heads, tails, strict=True)
        return mean_velocity(torch.cat([head[: config.block_size], tail]) for head, tail in pairs)

    def repeatable(runner: Any) -> GraphCall:
        heads = [each.item(runner, 0, slot) for slot, each in enumerate(speeches)]
        return pinned(runner, buckets=[bucket]).pack(heads)

    def reference(dit: Any) -> Outputs:
        return mean_velocity(each.reference_change(dit) for each in speeches)

    return Case(bucket.name, reference, ours, repeatable=repeatable)


def _solved(config: DitConfig, voice: Voice) -> Case:
    codes = torch.randint(config.num_codes, (1, SOLVED_CODES), generator=seeded(0))

    def ours(runner: Any) -> Outputs:
        return {"mel": complete(runner.mel(codes[0].tolist(), voice, seeded(0), solver.RUNGE_KUTTA))}

    return Case("solver", lambda dit: {"mel": reference_mel(dit, codes, voice)}, ours)


def vocoder_cases(model: Model, earlier: Outputs) -> list[Case]:
    """Makes the vocoder's one case, from the reference DiT's mel if it has run."""
    config = model.weights.config_of("dit")
    noise = torch.randn(SOLVED_CODES * config.repeats, config.mel_dim, generator=seeded(0))
    mel = earlier.get("mel", noise + TYPICAL_MEL)

    def ours(vocoder: Any) -> Outputs:
        return {"samples": complete(vocoder.waveform(mel)).view(len(mel), -1)}

    name = f"{'gpu' if model.settings.vocoder_on_gpu else 'host'}_{model.settings.dtype_name('vocoder')}"
    return [Case(name, lambda bigvgan: {"samples": bigvgan(mel.T[None]).view(len(mel), -1)}, ours)]
