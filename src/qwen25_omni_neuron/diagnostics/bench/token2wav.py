"""Runs and times Token2Wav, ours and the reference's, from the same codes, voice and noise."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.voices import Voice
from qwen25_omni_neuron.components.calls import Steps, complete
from qwen25_omni_neuron.components.dit import solver
from qwen25_omni_neuron.diagnostics.bench.machine import timed
from qwen25_omni_neuron.diagnostics.bench.plan import EVALUATIONS
from qwen25_omni_neuron.diagnostics.reference import load_reference
from qwen25_omni_neuron.engine.model import Model

SEED = 0
WARM_UP_FRAMES = 128


@dataclass(frozen=True)
class Timing:
    dit_seconds: float
    vocoder_seconds: float
    waveform: Tensor | None = None  # None where the DiT's time is scaled from a few evaluations

    @property
    def seconds(self) -> float:
        return self.dit_seconds + self.vocoder_seconds


def our_timings(model: Model, count: int, evaluations: int | None) -> dict[str, Timing]:
    """By `speech_quality`."""
    if evaluations:
        mel, each = time_evaluations(model, count, evaluations)
        _, vocoder_seconds = time_vocoder(model, mel)
        return {quality: Timing(each * needed, vocoder_seconds) for quality, needed in EVALUATIONS.items()}
    _our_mel(model, count, partial(_evaluate, 1))
    timings = {}
    for quality in EVALUATIONS:
        mel, dit_seconds = timed(partial(_our_mel, model, count, solver.SOLVERS[quality]))
        waveform, vocoder_seconds = time_vocoder(model, mel)
        timings[quality] = Timing(dit_seconds, vocoder_seconds, waveform)
    return timings


def time_evaluations(model: Model, count: int, evaluations: int) -> tuple[Tensor, float]:
    """The noise, which has a mel's shape, and the seconds of one evaluation on `count` codes."""
    _our_mel(model, count, partial(_evaluate, 1))
    noise, seconds = timed(partial(_our_mel, model, count, partial(_evaluate, evaluations)))
    return noise, seconds / evaluations


def time_vocoder(model: Model, mel: Tensor) -> tuple[Tensor, float]:
    def vocode(frames: Tensor) -> Tensor:
        stream = model.runner("vocoder").stream()
        return torch.cat([stream.push(frames), stream.finish()])

    return _warm_and_time(vocode, mel)


@torch.no_grad()
def their_timing(model: Model, count: int, evaluations: int | None) -> Timing:
    with load_reference(model.source("dit"), "dit") as dit:
        mel, dit_seconds = _their_mel(dit, *_inputs(model, count), evaluations)
    with load_reference(model.source("vocoder"), "vocoder") as bigvgan:
        waveform, vocoder_seconds = _warm_and_time(lambda frames: bigvgan(frames.T[None]).flatten(), mel)
    return Timing(dit_seconds, vocoder_seconds, None if evaluations else waveform)


def _their_mel(dit: Any, codes: Tensor, voice: Voice, evaluations: int | None) -> tuple[Tensor, float]:
    noise = torch.randn(len(codes) * dit.repeats, dit.mel_dim, generator=_seeded())
    speaker = voice.embedding[:, None].repeat(1, len(noise), 1)
    evaluate = partial(dit, noise[None], voice.reference_mel, speaker, codes[None], torch.tensor(0.5))
    evaluate()
    if evaluations:
        return noise, sum(timed(evaluate)[1] for _ in range(evaluations)) / evaluations * EVALUATIONS["high"]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(SEED)
        return timed(lambda: dit.sample(voice.embedding, voice.reference_mel, codes[None])[0].T)


@torch.no_grad()
def _our_mel(model: Model, count: int, solve: solver.Solver) -> Tensor:
    codes, voice = _inputs(model, count)
    return complete(model.runner("dit").mel(codes.tolist(), voice, _seeded(), solve))


def _evaluate(evaluations: int, velocity: solver.Velocity, state: Tensor) -> Steps[Tensor]:
    """In a solver's place: it does the evaluations and stays where it began."""
    for index in range(evaluations):
        yield from velocity(index % solver.TIMES, state)
    return state


def _warm_and_time(vocode: Callable[[Tensor], Tensor], mel: Tensor) -> tuple[Tensor, float]:
    vocode(mel[:WARM_UP_FRAMES])
    return timed(partial(vocode, mel))


def _inputs(model: Model, count: int) -> tuple[Tensor, Voice]:
    codes = torch.randint(model.source("dit").config.of("dit").num_codes, (count,), generator=_seeded())
    return codes, next(iter(model.voices.values()))


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(SEED)
