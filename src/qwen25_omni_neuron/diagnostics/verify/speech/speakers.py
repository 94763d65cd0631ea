"""Makes the speech that is judged: the build's in each case, and transformers' own."""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from transformers import LogitsProcessorList

from qwen25_omni_neuron.api.omni import Omni
from qwen25_omni_neuron.checkpoint.quiet import quiet_transformers
from qwen25_omni_neuron.components.buckets import CODES_A_SECOND
from qwen25_omni_neuron.diagnostics.reference import KnownCodes
from qwen25_omni_neuron.diagnostics.verify.speech.cases import SpeechCase, Utterance
from qwen25_omni_neuron.diagnostics.verify.speech.texts import TOOL, Language
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.outputs import Reply
from qwen25_omni_neuron.engine.pacing.listener import SpeechProgress
from qwen25_omni_neuron.engine.stages.passages import Passages, ReplyCutter
from qwen25_omni_neuron.inputs.script.sentences import seconds_to_say

# These end a model that never stops. The speech has more room than the text, so the limit cuts no words.
TEXT_FACTOR, SPEECH_FACTOR = 1.5, 2.0


def speak_build(omni: Omni, case: SpeechCase, language: Language, text: str, seed: int) -> Utterance:
    """Asks the build for a text. With one seed, all the qualities get the same text and codes."""
    model = omni.engine.model
    options: dict[str, Any] = {
        "voice": _voice(model),
        "seed": seed,
        "speech_quality": case.quality,
        "exact_speech": not case.streamed,
        "max_speech_tokens": _most_codes(text),
    }
    if case.kind == "text-to-speech":
        events = omni.stream_speech(text, **options)
    else:
        persona = [{"role": "system", "content": language.persona}] if case.kind == "persona" else []
        options |= {"tools": [TOOL]} if case.kind == "tools" else {}
        events = omni.stream(
            [*persona, _asking_for(text, language)], max_new_tokens=_most_tokens(model, text), **options
        )
    *_, last = events
    reply = cast(Reply, last)
    assert reply.audio is not None
    if case.kind == "text-to-speech":
        return Utterance(text, reply.audio)
    decode = model.prompts.tokenizer.backend_tokenizer.decode
    return Utterance(reply.text, reply.audio, count_passages(reply.token_ids, decode))


@torch.no_grad()
def speak_reference(whole: Any, model: Model, language: Language, text: str) -> Utterance:
    """Asks transformers' whole model for a text, with Qwen's prompt for speech and its own sampling."""
    ids = model.prompts.build([_asking_for(text, language)], speaking=True).token_ids[None].long()
    tokenizer, talker = model.prompts.tokenizer, model.weights.config_of("talker")
    ends = (talker.tts_codec_pad_token_id, talker.tts_codec_end_token_id)
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        sequences, waveform = whole.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            speaker=_voice(model),
            thinker_eos_token_id=list(model.config.prompt.eos_token_ids or [tokenizer.eos_token_id]),
            thinker_min_new_tokens=1,  # transformers raises on a reply with no text, or with no code
            talker_min_new_tokens=1,
            thinker_max_new_tokens=_most_tokens(model, text),
            talker_max_new_tokens=_most_codes(text),
            talker_logits_processor=LogitsProcessorList(
                [KnownCodes(model.weights.config_of("dit").num_codes, ends)]
            ),
        )
    written = tokenizer.backend_tokenizer.decode(sequences[0, ids.shape[1] :].tolist())
    return Utterance(written, waveform.flatten().numpy())


def _voice(model: Model) -> str:
    return next(iter(model.weights.voices))


def _asking_for(text: str, language: Language) -> dict[str, Any]:
    return {"role": "user", "content": language.instruction + text}


def _most_tokens(model: Model, text: str) -> int:
    return math.ceil(TEXT_FACTOR * len(model.prompts.tokenize(text)))


def _most_codes(text: str) -> int:
    return math.ceil(SPEECH_FACTOR * seconds_to_say(text) * CODES_A_SECOND)


def count_passages(tokens: Sequence[int], decode: Callable[[Sequence[int]], str]) -> int:
    """Counts the passages that the engine cut a reply into. The last token is never spoken."""
    passages = Passages(SpeechProgress())
    cutter = ReplyCutter(passages, decode)
    cutter.update(tokens, [torch.empty(0)] * (len(tokens) - 1), is_last=True)
    return len(passages.items)
