"""Times one whole spoken reply against transformers' `generate`, with equal numbers of tokens and codes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from qwen25_omni_neuron.api.omni import Omni
from qwen25_omni_neuron.checkpoint.quiet import quiet_transformers
from qwen25_omni_neuron.components.buckets import CODES_A_SECOND
from qwen25_omni_neuron.diagnostics.bench.machine import timed
from qwen25_omni_neuron.diagnostics.bench.plan import QUESTIONS, Bench, default_voice
from qwen25_omni_neuron.diagnostics.bench.report import BenchReport, Row
from qwen25_omni_neuron.diagnostics.bench.requests import (
    SPOKEN_TOKENS,
    WARM_UP_CODES,
    WARM_UP_QUESTIONS,
    WARM_UP_TOKENS,
)
from qwen25_omni_neuron.diagnostics.reference import KnownCodes, load_whole_reference
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.outputs import Reply

GPU_RATIO_TARGET = 8.0


def measure_reply(bench: Bench, report: BenchReport) -> None:
    """Adds the row for a spoken reply. Ours runs first and sets the length, as its Talker may stop early."""
    bench.progress.say("Timing a whole spoken reply ...")
    with bench.model() as model:
        reply, ours = _our_reply(model, bench.plan.codes)
    tokens, codes, on_gpu = len(reply.token_ids), len(reply.codes), model.settings.uses_gpu
    if not codes:
        report.notes.append("The reply section is left out, because its reply was too short to speak.")
        return
    bench.progress.say("Timing a whole spoken reply in transformers ...")
    device = "cuda" if on_gpu else "cpu"
    with (
        load_whole_reference(model.weights, device, model.settings.dtype_of("thinker")) as whole,
        quiet_transformers(),
    ):
        _their_reply(whole, model, WARM_UP_QUESTIONS[0], *_warm_up_size(model, tokens, codes))
        _, theirs = timed(partial(_their_reply, whole, model, QUESTIONS[0], tokens, codes))
    target = GPU_RATIO_TARGET if on_gpu else None
    report.rows.append(Row(work="Spoken reply", seconds=ours, baseline_seconds=theirs, ratio_target=target))
    report.notes.append(
        f"The spoken reply has {tokens} tokens and {codes / CODES_A_SECOND:.2f} s of speech on both sides, "
        f"at high quality. transformers ran in {model.settings.dtype}, with Token2Wav always in float32. "
        f"Of the prompt's {reply.usage.prompt_tokens} tokens, ours had "
        f"{reply.usage.prompt_tokens_details.cached_tokens} cached."
    )


def _warm_up_size(model: Model, tokens: int, codes: int) -> tuple[int, int]:
    """The tokens and codes of the warm-up reply.

    A GPU rehearses the whole reply, because its first run of each shape is slow. That would take a CPU
    minutes.
    """
    return (tokens, codes) if model.settings.uses_gpu else (WARM_UP_TOKENS, min(WARM_UP_CODES, codes))


def _our_reply(model: Model, most_codes: int) -> tuple[Reply, float]:
    def answer(question: str, tokens: int, codes: int) -> Reply:
        return omni.generate(
            _messages(question),
            voice=default_voice(model),
            max_new_tokens=tokens,
            ignore_eos=True,
            max_speech_tokens=codes + 1,  # the last code is dropped
            speech_quality="high",
            seed=0,
        )

    with Omni(model) as omni:
        answer(WARM_UP_QUESTIONS[0], *_warm_up_size(model, SPOKEN_TOKENS, most_codes))
        return timed(partial(answer, QUESTIONS[0], SPOKEN_TOKENS, most_codes))


def _their_reply(whole: Any, model: Model, question: str, tokens: int, codes: int) -> Tensor:
    """Returns the waveform of a reply of exactly these lengths."""
    ids = model.prompts.build(_messages(question), speaking=True).token_ids[None].long().to(whole.device)
    only_sound = KnownCodes(model.weights.config_of("dit").num_codes)
    _, waveform = whole.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        speaker=default_voice(model),
        thinker_min_new_tokens=tokens,
        thinker_max_new_tokens=tokens,
        talker_max_new_tokens=codes + 1,
        talker_logits_processor=LogitsProcessorList([only_sound]),
    )
    return waveform.cpu()


def _messages(question: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": question}]
