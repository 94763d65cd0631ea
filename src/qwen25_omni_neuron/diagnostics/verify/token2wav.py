"""Cases for the DiT and the vocoder."""

from typing import Any

import torch

from qwen25_omni_neuron.checkpoint.config import DitConfig
from qwen25_omni_neuron.checkpoint.voices import Voice
from qwen25_omni_neuron.components.calls import complete
from qwen25_omni_neuron.components.dit import solver
from qwen25_omni_neuron.components.dit.graph import bucket_name
from qwen25_omni_neuron.diagnostics.reference import reference_mel, seeded
from qwen25_omni_neuron.diagnostics.verify.cases import Case, Outputs, pinned
from qwen25_omni_neuron.engine.model import Model

GUIDANCE = 0.5  # the default of the reference's `sample`
SOLVED_CODES = 41  # three blocks and a part, and more than one window of the vocoder


def dit_cases(model: Model, _earlier: Outputs) -> list[Case]:
    """Makes a case for each of the DiT's buckets, and one for the whole solver."""
    config, voices = model.weights.source("dit").config.of("dit"), list(model.weights.voices.values())
    evaluations = [
        _evaluation(config, bucket, voices[index % len(voices)], time=(5 + 11 * index) % solver.TIMES)
        for index, bucket in enumerate(model.settings.buckets.dit)
    ]
    return [*evaluations, _solved(config, voices[0])]


def _evaluation(config: DitConfig, bucket: int, voice: Voice, time: int) -> Case:
    """Compares one velocity, where a fault shows far more than in a mel. The input spans two tiles."""
    count = (2 * bucket + 1) * config.block_size // config.repeats // 2
    codes = torch.randint(config.num_codes, (1, count), generator=seeded(bucket))
    state = torch.randn(count * config.repeats, config.mel_dim, generator=seeded(bucket))

    def reference(dit: Any) -> Outputs:
        speaker = voice.embedding[:, None].expand(-1, len(state), -1)
        guided, unguided = dit(state[None], voice.reference_mel, speaker, codes, solver.times()[time])
        return {"velocity": guided + GUIDANCE * (guided - unguided)}

    def ours(runner: Any) -> Outputs:
        tiles = pinned(runner, sizes=[bucket]).prepare_whole(codes[0].tolist(), voice)
        return {"velocity": complete(runner.velocity(tiles, time, state))[0]}

    return Case(bucket_name(bucket), reference, ours)


def _solved(config: DitConfig, voice: Voice) -> Case:
    codes = torch.randint(config.num_codes, (1, SOLVED_CODES), generator=seeded(0))

    def ours(runner: Any) -> Outputs:
        return {"mel": complete(runner.mel(codes[0].tolist(), voice, seeded(0), solver.runge_kutta))}

    return Case("solver", lambda dit: {"mel": reference_mel(dit, codes, voice)}, ours)


def vocoder_cases(_model: Model, earlier: Outputs) -> list[Case]:
    """Makes the vocoder's one case, from the reference DiT's mel."""
    mel = earlier["mel"]

    def ours(vocoder: Any) -> Outputs:
        stream = vocoder.stream()
        return {"samples": torch.cat([stream.push(mel), stream.finish()]).view(len(mel), -1)}

    return [Case("host", lambda bigvgan: {"samples": bigvgan(mel.T[None]).view(len(mel), -1)}, ours)]
