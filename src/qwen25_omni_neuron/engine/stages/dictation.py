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
from qwen25_omni_neuron.engine.stages.encoders import row_ids_of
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
    thinker, slot = model.runner("thinker"), request.slot
    assert slot is not None
    request.mark("first_token")
    request.sink(TextDelta(request.text))
    for reading in readings:
        prompt, reply = reading.passage.prompt, torch.tensor(reading.passage.token_ids)
        if reading is not readings[0]:
            slot.keep(0)
            slot.prompt_length = len(prompt)
        positions = torch.arange(len(prompt), len(prompt) + len(reply)).expand(3, -1)
        row_ids = torch.cat([row_ids_of(prompt, []), torch.cat([reply[None], positions])], dim=1)
        sequence = Sequence(thinker, slot.index, row_ids[1:], slot.rows, wants_hidden=True)
        yield from prefill(sequence, slot, row_ids, thinker.embed(row_ids[0, slot.rows :]))
        reading.states.items += slot.states[len(prompt) :].clone()
        reading.states.closed = True
        yield from reading.codes.wait_for(math.inf)  # the Talker reads the slot until then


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
