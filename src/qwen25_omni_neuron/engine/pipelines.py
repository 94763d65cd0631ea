"""Wires stages into a request. These functions run on the client's side, and may take a while."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from qwen25_omni_neuron.components.buckets import CODES_A_SECOND
from qwen25_omni_neuron.components.calls import Work
from qwen25_omni_neuron.components.dit.stream import MelPiece
from qwen25_omni_neuron.components.settings import SPEECH_COMPONENTS
from qwen25_omni_neuron.components.vocoder.runner import SAMPLE_RATE
from qwen25_omni_neuron.engine.cache.leases import ids_of
from qwen25_omni_neuron.engine.cache.pool import Claim
from qwen25_omni_neuron.engine.channels import Channel
from qwen25_omni_neuron.engine.grammar.parser import ReplyParser
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.outputs import NO_SOUND, FinishReason, Reply, Score, Scores, count_usage
from qwen25_omni_neuron.engine.pacing.listener import Listener
from qwen25_omni_neuron.engine.request import Request, Stage
from qwen25_omni_neuron.engine.sampling.logprobs import probabilities
from qwen25_omni_neuron.engine.sampling.sampler import Generators
from qwen25_omni_neuron.engine.stages.dictation import dictate, read_through
from qwen25_omni_neuron.engine.stages.encoders import Encoding, embed_prompt, encode_all, row_ids_of
from qwen25_omni_neuron.engine.stages.passages import Passage, Passages, ReplyCutter
from qwen25_omni_neuron.engine.stages.prefill import fill_caches
from qwen25_omni_neuron.engine.stages.scoring import score_choices, score_prompt
from qwen25_omni_neuron.engine.stages.talker import speech_rows, talk_through
from qwen25_omni_neuron.engine.stages.thinker import text_limit, think
from qwen25_omni_neuron.engine.stages.token2wav import make_mel, make_waveform, plan_chunks
from qwen25_omni_neuron.inputs.embeddings.file import Embedding
from qwen25_omni_neuron.inputs.prompt.choices import Choices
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
    embeddings, passages, codes = Channel[Tensor](), Passages(request.progress), Channel[int]()
    row_ids, most_rows = row_ids_of(prompt, encodings), len(prompt) + text_limit(model, prompt, options)
    # The prompt's last row must run, for its logits.
    claim = Claim(ids_of(row_ids), most_rows, scope, len(prompt) - 1, prompt.system_rows, needs_states=speaks)
    cutter = ReplyCutter(passages, model.prompts.tokenizer.backend_tokenizer.decode) if speaks else None
    thinking = partial(
        think, request, model, prompt, row_ids, options, parser, generators.text, embeddings, cutter
    )
    if options.scores_prompt:
        known = model.score_cache.find(prompt.token_ids, options.top_logprobs, scope)
        claim = replace(claim, reusable=len(known))
        thinking = partial(thinking, partial(score_prompt, request, model, prompt, options, known))
    request.claims["thinker"] = claim
    request.stages = [
        Stage("encoders", embed_prompt(request, model, prompt, encodings, embeddings), needs_slot=True),
        Stage("thinker", thinking(), needs_slot=True),
    ]
    if speaks:
        most_rows = len(prompt) + speech_rows(options)
        request.claims["talker"] = replace(
            claim, most_rows=most_rows, reusable=len(prompt), needs_states=False
        )
        talking = talk_through(request, model, prompt, options, generators.codes, passages, codes)
        _add_speech(request, model, options, generators.noise, talking, codes, exact_speech)
    warnings = [*options.warnings, *prompt.warnings]
    request.result = partial(_reply, request, options, [prompt], passages.items, codes.items, warnings)
    request.lap("loading")


def score(request: Request, model: Model, prompt: Prompt, choices: Choices, options: Options) -> None:
    """Encoders, then the Thinker over the prompt and over each choice. The result is a `Scores`."""
    scope = options.scope()
    encodings = [Encoding(model, span.modality, span.media, scope) for span in prompt.spans]
    embeddings, row_ids, logprobs = Channel[Tensor](), row_ids_of(prompt, encodings), list[float]()
    most_rows = len(prompt) + choices.longest
    request.claims["thinker"] = Claim(ids_of(row_ids), most_rows, scope, len(prompt) - 1, prompt.system_rows)
    scoring = score_choices(request, model, prompt, row_ids, choices.token_ids, embeddings, logprobs)
    request.stages = [
        Stage("encoders", embed_prompt(request, model, prompt, encodings, embeddings), needs_slot=True),
        Stage("thinker", scoring, needs_slot=True),
    ]
    request.result = partial(_scores, request, prompt, choices, logprobs)
    request.lap("loading")


def prefill(request: Request, model: Model, prompt: Prompt, options: Options) -> None:
    """Leaves in the caches what `chat` would compute of a prompt. It runs behind all other work."""
    scope, speaks = options.scope(request.session), options.voice is not None
    encodings = [Encoding(model, span.modality, span.media, scope) for span in prompt.spans]
    embeddings, row_ids = Channel[Tensor](), row_ids_of(prompt, encodings)
    claim = Claim(ids_of(row_ids), len(prompt), scope, len(prompt) - 1, prompt.system_rows, speaks)
    request.claims = {"thinker": claim} | ({"talker": replace(claim, needs_states=False)} if speaks else {})
    request.stages = [
        Stage("encoders", embed_prompt(request, model, prompt, encodings, embeddings), needs_slot=True),
        Stage("prefill", fill_caches(request, model, prompt, row_ids, embeddings), needs_slot=True),
    ]
    request.in_background, request.result = True, lambda: None


def speak(request: Request, model: Model, script: Script, options: Options, exact_speech: bool) -> None:
    """Feeds a text to the Thinker as its own reply, and then runs the stages of speech."""
    passages, codes = Passages(request.progress), Channel[int]()
    passages.items += [Passage(text=each.text) for each in script.passages]
    request.text, request.finish_reason = script.text, "stop"
    request.token_ids = [token for passage in script.passages for token in passage.token_ids]
    # Nobody follows up a text that was read aloud, so its rows are not kept.
    request.claims = {
        "thinker": Claim(b"", max(len(each.prompt) + len(each.token_ids) for each in script.passages)),
        "talker": Claim(b"", max(len(each.prompt) for each in script.passages) + speech_rows(options)),
    }
    request.stages = [Stage("thinker", dictate(request, model, script, passages), needs_slot=True)]
    talking = read_through(request, model, script, options, passages, codes)
    _add_speech(
        request, model, options, Generators.from_seed(options.seed).noise, talking, codes, exact_speech
    )
    prompts = [each.prompt for each in script.passages]
    request.result = partial(_reply, request, options, prompts, passages.items, codes.items, [], " ")
    request.lap("loading")


def _add_speech(
    request: Request,
    model: Model,
    options: Options,
    noise: torch.Generator,
    talking: Work[None],
    codes: Channel[int],
    is_exact: bool,
) -> None:
    voice, mel = model.weights.voice(options.voice), Channel[MelPiece]()
    request.speaks = True
    if not is_exact:
        plan = partial(plan_chunks, model.runner("dit"), model.runner("vocoder"), options.speech_quality)
        request.listener = Listener(request.began, plan, request.progress, request.speed)
    request.stages += [
        Stage("talker", talking, needs_slot=True),
        Stage("dit", make_mel(request, model, voice, options, noise, codes, mel)),
        Stage("vocoder", make_waveform(request, model, options, mel)),
    ]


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


def _scores(request: Request, prompt: Prompt, choices: Choices, logprobs: list[float]) -> Scores:
    request.mark("total")
    scores = list(map(Score, choices.texts, logprobs, probabilities(choices.token_ids, logprobs)))
    usage = count_usage([prompt], request.cached_rows, sum(map(len, choices.token_ids)), 0)
    warnings, highest = [*prompt.warnings, *request.warnings], max(each.probability for each in scores)
    if sum(each.probability == highest for each in scores) > 1:
        warnings.append("The likeliest choices tie, so the first is called best. float32 tells more apart.")
    return Scores(scores, usage, warnings, request.timings)


def _speech_warnings(passages: list[Passage], options: Options) -> list[str]:
    """Says what was left unspoken. `passages` have text."""
    warnings, limit = [], options.max_speech_tokens
    if any(each.reached_limit for each in passages):
        warnings.append(
            f"Words may be missing: the speech reached max_speech_tokens, which is {limit:,}, "
            f"or {limit / CODES_A_SECOND:g} s. Give a higher one."
        )
    if runaways := sum(each.is_cut and not each.reached_limit for each in passages):
        warnings.append(
            f"Words may be missing: in {runaways} of {len(passages)} passages the speech ran on far past its "
            "text, and was stopped. Try another seed. On a stand-in, set max_speech_tokens."
        )
    if silent := sum(each.first_code is not None and not (each.codes or each.is_cut) for each in passages):
        warnings.append(f"{NO_SOUND} for {silent} of {len(passages)} passages.")
    return warnings


def _reply(
    request: Request,
    options: Options,
    prompts: list[Prompt],
    passages: list[Passage],
    codes: list[int],
    warnings: list[str],
    between: str = "",
) -> Reply:
    """Builds a finished request's `Reply`. `between` is what stood between the texts of the passages."""
    assert request.finish_reason is not None
    passages = [each for each in passages if each.states.items]
    speech_finish_reason: FinishReason | None = None
    spoken_text = None
    if request.speaks:
        warnings += _speech_warnings(passages, options)
        if not passages and not (request.tool_calls and not request.text.strip()):
            warnings.append("The reply was too short to speak, so its audio is empty.")
        is_cut = any(each.is_cut for each in passages) or (not passages and request.finish_reason == "length")
        speech_finish_reason = "length" if is_cut else "stop"
        is_whole = passages and all(each.spoken_text == each.text for each in passages)
        spoken_text = request.text if is_whole else between.join(each.spoken_text for each in passages)
    request.mark("total")
    return Reply(
        text=request.text,
        token_ids=request.token_ids,
        codes=codes,
        audio=torch.cat([torch.empty(0), *request.audio]).numpy() if request.speaks else None,
        sample_rate=SAMPLE_RATE,
        usage=count_usage(prompts, request.cached_rows, len(request.token_ids), len(codes)),
        finish_reason=request.finish_reason,
        speech_finish_reason=speech_finish_reason,
        spoken_text=spoken_text,
        warnings=[*warnings, *request.warnings],
        timings=request.timings,
        tool_calls=request.tool_calls,
        logprobs=request.logprobs,
    )
