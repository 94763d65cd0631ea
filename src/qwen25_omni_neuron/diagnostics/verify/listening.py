"""Speaks one sentence at each speech quality, to compare by ear. Distances are reported, not judged."""

from dataclasses import dataclass
from itertools import product
from typing import Any, cast

import torch
from torch import Tensor

from qwen25_omni_neuron.api.omni import Omni
from qwen25_omni_neuron.components.dit.solver import SOLVERS
from qwen25_omni_neuron.diagnostics.reference import load_reference, reference_mel, snr_db
from qwen25_omni_neuron.diagnostics.table import table
from qwen25_omni_neuron.engine.outputs import Reply
from qwen25_omni_neuron.errors import EngineError

SENTENCE = "When the rain stopped, we walked down to the harbour and watched the fishing boats come in."
PROMPT = f"Say exactly this, and nothing else: {SENTENCE}"
# Seed 0 is that of `reference_mel`'s noise. The limits end a model that does not stop by itself.
OPTIONS: dict[str, Any] = {"seed": 0, "temperature": 0, "max_new_tokens": 30, "max_speech_tokens": 401}
FLOOR_DB = 60  # below the loudest part of the spectrum, past which differences are not counted
REFERENCE = "reference"


@dataclass(frozen=True)
class Listening:
    """The same speech codes as transformers speaks them, and as we do in each way."""

    sounds: dict[str, Tensor]  # by name, such as "live-streamed"

    def as_json(self) -> dict[str, dict[str, float]]:
        """Each of our sounds' distances from the reference's."""
        reference = self.sounds[REFERENCE]
        return {
            name: {"snr_db": snr_db(each, reference), "spectral_db": spectral_distance_db(each, reference)}
            for name, each in self.sounds.items()
            if name != REFERENCE
        }

    def __str__(self) -> str:
        rows = [
            (f"{name}.wav", f"{each['snr_db']:.1f}", f"{each['spectral_db']:.3f}")
            for name, each in self.as_json().items()
        ]
        return table([(f"against {REFERENCE}.wav", "SNR, dB", "spectral distance, dB"), *rows])


@torch.no_grad()
def listen(omni: Omni) -> Listening:
    """Speaks at each quality, whole and streamed, and has transformers speak the same codes."""
    model, sounds = omni.engine.model, dict[str, Tensor]()
    voice, messages = next(iter(model.weights.voices.values())), [{"role": "user", "content": PROMPT}]
    with model.progress.task("Speaking", 2 * len(SOLVERS) + 1, "sounds") as advance:
        for quality, way in product(SOLVERS, ("whole", "streamed")):
            options = {**OPTIONS, "voice": voice.name, "speech_quality": quality}
            *_, last = omni.stream(messages, exact_speech=way == "whole", **options)
            reply = cast(Reply, last)
            sounds[f"{quality}-{way}"] = torch.from_numpy(reply.audio)
            advance()
        if not reply.codes:
            raise EngineError(f"The model's reply, {reply.text!r}, has no speech. Check the weights.")
        with load_reference(model.weights.source("dit"), "dit") as dit:
            mel = reference_mel(dit, torch.tensor([reply.codes]), voice)
        with load_reference(model.weights.source("vocoder"), "vocoder") as bigvgan:
            reference = bigvgan(mel.T[None]).flatten()
        advance()
    return Listening({REFERENCE: reference, **sounds})


def spectral_distance_db(actual: Tensor, expected: Tensor) -> float:
    """The mean difference between two spectrograms. Unlike an SNR it ignores phase, as ears mostly do."""
    window = torch.hann_window(1024)
    spectra = torch.stack([actual, expected]).stft(
        1024, window=window, pad_mode="constant", return_complex=True
    )
    decibels = 20 * spectra.abs().clamp(min=1e-15).log10()
    return float(decibels.clamp(min=decibels[1].max() - FLOOR_DB).diff(dim=0).abs().mean())
