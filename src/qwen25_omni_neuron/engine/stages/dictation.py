"""The stages that speak a given text. Each of its passages has a prompt of its own."""

import torch

from qwen25_omni_neuron.components.calls import Until, Work
from qwen25_omni_neuron.engine.channels import Channel
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.outputs import TextDelta
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.engine.sampling.sampler import Generators
from qwen25_omni_neuron.engine.stages.passages import Passages
from qwen25_omni_neuron.engine.stages.sequence import Sequence
from qwen25_omni_neuron.engine.stages.talker import end_codes, talk
from qwen25_omni_neuron.engine.stages.thinker import prefill
from qwen25_omni_neuron.inputs.script.passages import Script


def dictate(request: Request, model: Model, script: Script, passages: Passages) -> Work[None]:
    """Prefills each prompt together with its reply, and writes a state for every token of the reply."""
    thinker, lease = model.runner("thinker"), request.leases["thinker"]
    request.mark("first_token")
    request.sink(TextDelta(request.text))
    for given, passage in zip(script.passages, passages.items, strict=True):
        # A passage overwrites the last one's rows, so wait until the Talker is done with their states.
        yield Until(lambda passage=passage: passage.first_code is not None)  # type: ignore[misc]
        tokens = torch.cat([given.prompt.token_ids, torch.tensor(given.token_ids)])
        sequence = Sequence(thinker, lease, torch.arange(len(tokens)).expand(3, -1), wants_hidden=True)
        yield from prefill(sequence, thinker.embed(tokens), torch.ones_like(tokens, dtype=torch.bool))
        passage.states.items += lease.states(len(given.prompt), len(tokens))
        passage.states.closed = True
        passages.note_text()


def read_through(
    request: Request, model: Model, script: Script, options: Options, passages: Passages, codes: Channel[int]
) -> Work[None]:
    """Appends each passage's codes. `max_speech_tokens` holds for each."""
    for given, passage in zip(script.passages, passages.items, strict=True):
        passages.begin(passage, len(codes.items))
        yield from passage.states.wait_for(1)
        generator, limit = Generators.from_seed(options.seed).codes, options.max_speech_tokens
        yield from talk(request, model, given.prompt, 0, options, generator, passage, codes, limit)
    end_codes(passages, codes)
