"""Judges a greedy reply by teacher forcing.

In bfloat16 a near tie may fall the other way, and all that follows then differs. So transformers, in
float32, is made to repeat our choices, and each must be its best or very nearly so.
"""

from dataclasses import dataclass

import numpy as np
import torch
from transformers import LogitsProcessor, LogitsProcessorList

from support.reference import SPEECH_SYSTEM, Reference

# Of the largest logit. NxDI lets each of the top logits be off by 1%, so two may swap within 2%.
MARGINS = {"float32": 1e-4, "bfloat16": 0.02}


class Forced(LogitsProcessor):
    """Dictates `choices`, and notes how far each is below the best of the first `allowed` ids."""

    def __init__(self, choices, allowed=None):
        self.choices, self.allowed, self.gaps = choices, allowed, []

    def __call__(self, input_ids, scores):
        choice, logits = self.choices[len(self.gaps)], scores[0, : self.allowed]
        self.gaps.append(float((logits.max() - scores[0, choice]) / logits[logits.isfinite()].abs().max()))
        forced = torch.full_like(scores, -torch.inf)
        forced[0, choice] = 0
        return forced


@dataclass
class Verdict:
    prompt_tokens: int
    token_gaps: list
    code_gaps: list
    audio: np.ndarray | None  # the reference's, from our codes


class Judge:
    def __init__(self, checkpoint, dtype):
        self.reference, self.config = Reference(checkpoint.folder), checkpoint.config
        self.margin = MARGINS[dtype]

    def follow(self, messages, reply, voice=None, seed=0):
        inputs = self.reference.inputs([SPEECH_SYSTEM, *messages] if voice else messages)
        tokens = Forced(reply.token_ids)
        # The reference drops its last code.
        codes = Forced(
            [*reply.codes, self.config.of("talker").tts_codec_end_token_id], self.config.of("dit").num_codes
        )
        torch.manual_seed(seed)
        result = self.reference.model.generate(
            **inputs,
            return_audio=bool(voice),
            speaker=voice or "Chelsie",
            thinker_max_new_tokens=len(tokens.choices),
            thinker_logits_processor=LogitsProcessorList([tokens]),
            talker_max_new_tokens=len(codes.choices),
            talker_logits_processor=LogitsProcessorList([codes]),
            talker_do_sample=False,
        )
        audio = result[1].numpy() if voice else None
        return Verdict(inputs["input_ids"].shape[1], tokens.gaps, codes.gaps[:-1], audio)

    def check_text(self, reply, verdict):
        assert reply.usage.prompt_tokens == verdict.prompt_tokens
        assert len(verdict.token_gaps) == len(reply.token_ids) > 0
        assert max(verdict.token_gaps) <= self.margin, verdict.token_gaps
