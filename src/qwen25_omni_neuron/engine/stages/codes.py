"""The Talker's stage: Thinker states in, as they come; speech codes out."""

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.voices import Voice
from qwen25_omni_neuron.components.calls import Steps
from qwen25_omni_neuron.components.talker.runner import TalkerRunner
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.outputs import FinishReason
from qwen25_omni_neuron.engine.prefix_cache import Slot
from qwen25_omni_neuron.engine.sampling.sampler import Sampler
from qwen25_omni_neuron.engine.stages.decoding import Sequence
from qwen25_omni_neuron.engine.stages.text import TextStage


class CodeStage:
    def __init__(
        self, model: Model, text: TextStage, voice: Voice, options: Options, generator: torch.Generator
    ) -> None:
        self.codes: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._text, self._limit = text, options.max_speech_tokens
        self._talker: TalkerRunner = model.runner("talker")
        config = self._talker.config
        self._voice, self._text_end, self._text_pad = model.runner("thinker").embed(
            [voice.token_id, config.tts_text_end_token_id, config.tts_text_pad_token_id]
        )
        self._end_codes = (config.tts_codec_pad_token_id, config.tts_codec_end_token_id)
        # The Talker's vocabulary is larger than the DiT's. The reference bars only the start code,
        # and crashes on the rest.
        unknown_to_dit = range(model.source("dit").config.of("dit").num_codes, config.vocab_size)
        self._sampler = Sampler(
            generator,
            temperature=options.speech_temperature,
            top_k=40,
            top_p=0.8,
            repetition_penalty=1.05,
            history=[
                config.tts_codec_mask_token_id,
                config.tts_codec_pad_token_id,
                config.tts_codec_start_token_id,
            ],
            forbidden=[code for code in unknown_to_dit if code not in self._end_codes],
        )

    def run(self, slot: Slot) -> Steps[None]:
        first_state = yield from self._text.spoken_state(0)
        if first_state is None:
            self.finish_reason = self._text.finish_reason
            return
        prompt = self._text.prompt
        states = torch.cat(slot.states)[: len(prompt)]
        inputs, positions = self._talker.opening(states, prompt.positions, self._voice, first_state)
        sequence = Sequence(self._talker, slot.index, positions, cached=slot.talker_rows)
        output = yield from sequence.prefill(inputs)
        slot.talker_rows = len(prompt)  # a follow-up has no use for the voice and the codes after them
        del inputs, states
        text_ended = False
        while self._accept(self._sampler(output.logits)):
            state: Tensor | None = (
                self._text_pad if text_ended else (yield from self._text.spoken_state(len(self.codes)))
            )
            if state is None:
                state, text_ended = self._text_end, True
            output = yield from sequence.decode(torch.tensor(self.codes[-1:], dtype=torch.int32), state[None])

    def _accept(self, code: int) -> bool:
        """The reference drops the last code, even where the limit ended the speech. So do we."""
        if code in self._end_codes:
            self.finish_reason = "stop"
        elif len(self.codes) + 1 == self._limit:
            self.finish_reason = "length"
        else:
            self.codes.append(code)
        return self.finish_reason is None
