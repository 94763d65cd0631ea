"""Wires stages into a request. These functions run on the client's side, and may take a while."""

from functools import partial

import torch
from torch import Tensor

from qwen25_omni_neuron.components.dit.stream import MelPiece
from qwen25_omni_neuron.components.settings import SPEECH_COMPONENTS
from qwen25_omni_neuron.components.vocoder.runner import SAMPLE_RATE
from qwen25_omni_neuron.engine.channels import Channel
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.outputs import Reply, count_usage
from qwen25_omni_neuron.engine.request import Request, Stage
from qwen25_omni_neuron.engine.sampling.sampler import Generators
from qwen25_omni_neuron.engine.scheduler import Listener
from qwen25_omni_neuron.engine.stages.decoders import talk, think
from qwen25_omni_neuron.engine.stages.encoders import Encoding, embed_prompt, encode_all, row_ids_of
from qwen25_omni_neuron.engine.stages.token2wav import make_mel, make_waveform
from qwen25_omni_neuron.inputs.embeddings.file import Embedding
from qwen25_omni_neuron.inputs.prompt.media import Measured
from qwen25_omni_neuron.inputs.types import Encoded, Prompt, encoder_of


def components_for(prompt: Prompt, options: Options) -> list[str]:
    """The components that `chat` needs."""
    encoders = [encoder_of(span.modality) for span in prompt.spans if not isinstance(span.media, Encoded)]
    return ["thinker", *encoders, *(SPEECH_COMPONENTS if options.voice is not None else ())]


def chat(request: Request, model: Model, prompt: Prompt, options: Options, exact_speech: bool) -> None:
    """Encoders, then the Thinker, and with a voice the stages of speech. The result is a `Reply`."""
    generators = Generators.from_seed(options.seed)
    encodings = [Encoding(model, span.modality, span.media) for span in prompt.spans]
    embeddings, states, codes = Channel[Tensor](), Channel[Tensor](), Channel[int]()
    request.row_ids = row_ids_of(prompt, encodings)
    request.stages = [
        Stage("encoders", embed_prompt(request, model, prompt, encodings, embeddings), needs_slot=True),
        Stage("thinker", think(request, model, prompt, options, generators.text, embeddings, states), True),
    ]
    if options.voice is not None:
        voice, mel = model.weights.voice(options.voice), Channel[MelPiece]()
        request.speaks, request.listener = True, None if exact_speech else Listener(request.began)
        request.stages += [
            Stage("talker", talk(request, model, prompt, options, generators.codes, states, codes), True),
            Stage("dit", make_mel(request, model, voice, options, generators.noise, states, codes, mel)),
            Stage("vocoder", make_waveform(request, model, options, mel)),
        ]
    request.result = partial(_reply, request, prompt, options, codes.items)
    request.lap("loading")


def encode(request: Request, model: Model, item: Measured) -> None:
    """Encodes one media item. It needs no KV slot, so no cached conversation is evicted."""
    encodings = {encoder_of(kind): Encoding(model, kind, make()) for kind, make in item.makers.items()}
    tensors: dict[str, Tensor] = {}
    request.stages = [Stage("encoders", encode_all(encodings, tensors))]
    request.result = partial(
        Embedding,
        modality=item.extent.modality,
        tensors=tensors,
        fingerprints={encoder: model.weights.fingerprint(encoder) for encoder in encodings},
        grid=item.extent.grid,
        seconds_per_pair=item.extent.seconds_per_pair,
        warnings=(*item.warnings, *item.late_warnings),
    )


def _reply(request: Request, prompt: Prompt, options: Options, codes: list[int]) -> Reply:
    assert request.finish_reason is not None
    warnings = [*options.warnings, *prompt.warnings]
    if request.speaks and not codes:
        warnings.append("The reply was too short to speak, so its audio is empty.")
    request.mark("total")
    return Reply(
        text=request.text,
        token_ids=request.token_ids,
        codes=codes,
        audio=torch.cat([torch.empty(0), *request.audio]).numpy() if request.speaks else None,
        sample_rate=SAMPLE_RATE,
        usage=count_usage(prompt, request.cached_rows, len(request.token_ids), len(codes)),
        finish_reason=request.finish_reason,
        speech_finish_reason=request.speech_finish_reason,
        warnings=warnings,
        timings=request.timings,
    )
