"""Wires stages into a request. These functions run on the client's side, and may take a while."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from qwen25_omni_neuron.components.dit.stream import MelPiece
from qwen25_omni_neuron.components.settings import SPEECH_COMPONENTS
from qwen25_omni_neuron.components.vocoder.runner import SAMPLE_RATE
from qwen25_omni_neuron.engine.cache.leases import ids_of
from qwen25_omni_neuron.engine.cache.pool import Claim
from qwen25_omni_neuron.engine.channels import Channel
from qwen25_omni_neuron.engine.grammar.parser import ReplyParser
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.outputs import Reply, count_usage
from qwen25_omni_neuron.engine.request import Request, Stage
from qwen25_omni_neuron.engine.sampling.sampler import Generators
from qwen25_omni_neuron.engine.scheduler import Listener
from qwen25_omni_neuron.engine.stages.dictation import Reading, dictate, make_mels, make_waveforms, talk_all
from qwen25_omni_neuron.engine.stages.encoders import Encoding, embed_prompt, encode_all, row_ids_of
from qwen25_omni_neuron.engine.stages.talker import speech_rows, talk
from qwen25_omni_neuron.engine.stages.thinker import text_limit, think
from qwen25_omni_neuron.engine.stages.token2wav import make_mel, make_waveform
from qwen25_omni_neuron.inputs.embeddings.file import Embedding
from qwen25_omni_neuron.inputs.prompt.media import Measured
from qwen25_omni_neuron.inputs.script.passages import Script
from qwen25_omni_neuron.inputs.types import Encoded, Prompt, encoder_of


def components_for(prompt: Prompt, options: Options) -> list[str]:
    """The components that `chat` needs."""
    encoders = [encoder_of(span.modality) for span in prompt.spans if not isinstance(span.media, Encoded)]
    return ["thinker", *encoders, *(SPEECH_COMPONENTS if options.voice is not None else ())]


def chat(request: Request, model: Model, prompt: Prompt, options: Options, exact_speech: bool) -> None:
    """Encoders, then the Thinker, and with a voice the stages of speech. The result is a `Reply`."""
    generators = Generators.from_seed(options.seed)
    parser = ReplyParser(model.prompts.tokenizer.backend_tokenizer, model.grammars, options)
    scope, speaks = options.scope(request.session), options.voice is not None
    encodings = [Encoding(model, span.modality, span.media, scope) for span in prompt.spans]
    embeddings, states, codes = Channel[Tensor](), Channel[Tensor](), Channel[int]()
    row_ids, most_rows = row_ids_of(prompt, encodings), len(prompt) + text_limit(model, prompt, options)
    # The prompt's last row must run, for its logits.
    claim = Claim(ids_of(row_ids), most_rows, scope, len(prompt) - 1, prompt.system_rows, needs_states=speaks)
    request.claims["thinker"] = claim
    thinking = think(
        request, model, prompt, row_ids, options, parser, generators.text, embeddings, states, codes
    )
    request.stages = [
        Stage("encoders", embed_prompt(request, model, prompt, encodings, embeddings), needs_slot=True),
        Stage("thinker", thinking, needs_slot=True),
    ]
    if speaks:
        most_rows = len(prompt) + speech_rows(options)
        request.claims["talker"] = replace(
            claim, most_rows=most_rows, reusable=len(prompt), needs_states=False
        )
        voice, mel = model.weights.voice(options.voice), Channel[MelPiece]()
        request.speaks, request.listener = True, None if exact_speech else Listener(request.began)
        request.stages += [
            Stage("talker", talk(request, model, prompt, options, generators.codes, states, codes), True),
            Stage("dit", make_mel(request, model, voice, options, generators.noise, states, codes, mel)),
            Stage("vocoder", make_waveform(request, model, options, mel)),
        ]
    request.result = partial(_reply, request, [prompt], codes.items, [*options.warnings, *prompt.warnings])
    request.lap("loading")


def speak(request: Request, model: Model, script: Script, options: Options, exact_speech: bool) -> None:
    """Feeds a text to the Thinker as its own reply, and then runs the stages of speech."""
    voice = model.weights.voice(options.voice)
    readings = [Reading(passage, Generators.from_seed(options.seed)) for passage in script.passages]
    request.text, request.finish_reason = script.text, "stop"
    request.token_ids = [token for passage in script.passages for token in passage.token_ids]
    # Nobody follows up a text that was read aloud, so its rows are not kept.
    request.claims = {
        "thinker": Claim(b"", max(len(each.prompt) + len(each.token_ids) for each in script.passages)),
        "talker": Claim(b"", max(len(each.prompt) for each in script.passages) + speech_rows(options)),
    }
    request.speaks, request.listener = True, None if exact_speech else Listener(request.began)
    request.stages = [
        Stage("thinker", dictate(request, model, readings), needs_slot=True),
        Stage("talker", talk_all(request, model, options, readings), needs_slot=True),
        Stage("dit", make_mels(request, model, voice, options, readings)),
        Stage("vocoder", make_waveforms(request, model, options, readings)),
    ]
    request.result = partial(_read_aloud, request, options, readings)
    request.lap("loading")


def encode(request: Request, model: Model, item: Measured) -> None:
    """Encodes one media item. It needs no slot and no block."""
    scope = Options().scope()
    encodings = {encoder_of(kind): Encoding(model, kind, make(), scope) for kind, make in item.makers.items()}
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


def _read_aloud(request: Request, options: Options, readings: list[Reading]) -> Reply:
    warnings = []
    if cut := sum(each.is_cut for each in readings):
        warnings.append(
            f"Words may be missing: in {cut} of {len(readings)} passages the speech reached "
            f"max_speech_tokens, which is {options.max_speech_tokens:,}."
        )
    if silent := sum(not each.codes.items and not each.is_cut for each in readings):
        warnings.append(f"The model made no sound for {silent} of {len(readings)} passages.")
    codes = [code for each in readings for code in each.codes.items]
    return _reply(request, [each.passage.prompt for each in readings], codes, warnings)


def _reply(request: Request, prompts: list[Prompt], codes: list[int], warnings: list[str]) -> Reply:
    assert request.finish_reason is not None
    only_calls = request.tool_calls and not request.text.strip()
    if request.speaks and not codes and not only_calls:
        warnings.append("The reply was too short to speak, so its audio is empty.")
    request.mark("total")
    return Reply(
        text=request.text,
        token_ids=request.token_ids,
        codes=codes,
        audio=torch.cat([torch.empty(0), *request.audio]).numpy() if request.speaks else None,
        sample_rate=SAMPLE_RATE,
        usage=count_usage(prompts, request.cached_rows, len(request.token_ids), len(codes)),
        finish_reason=request.finish_reason,
        speech_finish_reason=request.speech_finish_reason,
        warnings=[*warnings, *request.warnings],
        timings=request.timings,
        tool_calls=request.tool_calls,
        logprobs=request.logprobs,
    )
