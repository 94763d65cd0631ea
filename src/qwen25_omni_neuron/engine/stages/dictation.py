"""The stages that speak a given text. Each takes the passages in order, so their speech joins up."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.voices import Voice
from qwen25_omni_neuron.components.calls import Steps
from qwen25_omni_neuron.components.dit.stream import MelPiece
from qwen25_omni_neuron.engine.channels import Channel
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.outputs import TextDelta
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.engine.sampling.sampler import Generators
from qwen25_omni_neuron.engine.stages.sequence import Sequence
from qwen25_omni_neuron.engine.stages.talker import talk
from qwen25_omni_neuron.engine.stages.thinker import prefill
from qwen25_omni_neuron.engine.stages.token2wav import make_mel, make_waveform
from qwen25_omni_neuron.inputs.script.passages import Passage


@dataclass(eq=False)
class Reading:
    """One passage on its way through the stages."""

    passage: Passage
    generators: Generators
    states: Channel[Tensor] = field(default_factory=Channel)
    codes: Channel[int] = field(default_factory=Channel)
    mel: Channel[MelPiece] = field(default_factory=Channel)
    is_cut: bool = False


def dictate(request: Request, model: Model, readings: list[Reading]) -> Steps[None]:
    """Prefills each prompt together with its reply, and writes a state for every token of the reply."""
    thinker, lease = model.runner("thinker"), request.leases["thinker"]
    request.mark("first_token")
    request.sink(TextDelta(request.text))
    for reading in readings:  # each takes the rows of the one before
        prompt = reading.passage.prompt
        tokens = torch.cat([prompt.token_ids, torch.tensor(reading.passage.token_ids)])
        sequence = Sequence(thinker, lease, torch.arange(len(tokens)).expand(3, -1), wants_hidden=True)
        yield from prefill(sequence, thinker.embed(tokens), torch.ones_like(tokens, dtype=torch.bool))
        reading.states.items += lease.states(len(prompt), len(tokens))
        reading.states.closed = True
        yield from reading.codes.wait_for(math.inf)  # the Talker reads the states until then


def talk_all(request: Request, model: Model, options: Options, readings: list[Reading]) -> Steps[None]:
    """Writes each passage's codes, and notes those that reach the limit."""
    for each in readings:
        prompt, generator = each.passage.prompt, each.generators.codes
        yield from talk(request, model, prompt, options, generator, each.states, each.codes)
        each.is_cut = request.speech_finish_reason == "length"
    request.speech_finish_reason = "length" if any(each.is_cut for each in readings) else "stop"


def make_mels(
    request: Request, model: Model, voice: Voice, options: Options, readings: list[Reading]
) -> Steps[None]:
    """Writes each passage's mel."""
    frames = 0
    for each in readings:
        noise = each.generators.noise
        yield from make_mel(request, model, voice, options, noise, each.states, each.codes, each.mel, frames)
        frames += sum(len(piece.finished) for piece in each.mel.items)


def make_waveforms(request: Request, model: Model, options: Options, readings: list[Reading]) -> Steps[None]:
    """Appends each passage's speech to the request's `audio`."""
    for each in readings:
        yield from make_waveform(request, model, options, each.mel)
