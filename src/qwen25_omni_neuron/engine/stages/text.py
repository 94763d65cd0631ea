"""The Thinker's stage: embeddings in; tokens, text and states out."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from qwen25_omni_neuron.components.calls import Steps
from qwen25_omni_neuron.components.decoder.runner import Run, RunOutput
from qwen25_omni_neuron.engine.channels import Until
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import DEFAULT_MAX_NEW_TOKENS, Options
from qwen25_omni_neuron.engine.outputs import FinishReason
from qwen25_omni_neuron.engine.prefix_cache import Slot
from qwen25_omni_neuron.engine.sampling.detokenizer import Transcript
from qwen25_omni_neuron.engine.sampling.sampler import Sampler
from qwen25_omni_neuron.engine.stages.decoding import Sequence
from qwen25_omni_neuron.engine.stages.embeddings import EmbeddingStage
from qwen25_omni_neuron.inputs.types import Prompt


class TextStage:
    def __init__(self, model: Model, prompt: Prompt, options: Options, generator: torch.Generator) -> None:
        self.prompt = prompt
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        tokenizer = model.prompts.tokenizer
        self.transcript = Transcript(partial(tokenizer.decode, skip_special_tokens=True), options.stops)
        self._reply_states: list[Tensor] = []
        self._thinker = model.runner("thinker")
        self._end_tokens = model.config.prompt.eos_token_ids or (tokenizer.eos_token_id,)
        room = model.settings.max_model_len - len(prompt)
        self._limit = options.max_new_tokens or min(DEFAULT_MAX_NEW_TOKENS, room)
        self._has_stops = bool(options.stops)
        self._sampler = Sampler(
            generator,
            temperature=options.temperature,
            top_k=options.top_k,
            top_p=options.top_p,
            repetition_penalty=options.repetition_penalty,
            history=prompt.token_ids.tolist(),
        )

    def run(self, source: EmbeddingStage, slot: Slot, on_token: Callable[[str], None]) -> Steps[None]:
        """What the Talker hears of a row is its final state, plus its embedding where it is a real token."""

        def keep_chunk(run: Run, output: RunOutput) -> None:
            assert output.hidden is not None
            keys = source.keys[:, run.start : run.start + len(run)]
            slot.extend(keys, output.hidden + run.inputs[0] * (keys[0, :, None] >= 0))

        yield Until(lambda: source.embeddings is not None)
        assert source.embeddings is not None
        sequence = Sequence(self._thinker, slot.index, self.prompt.positions, cached=slot.keys.shape[1])
        output = yield from sequence.prefill((source.embeddings,), keep_chunk)
        source.embeddings = None
        while True:
            token = self._sampler(output.logits)
            on_token(self._accept(token))
            if self.finish_reason:
                return
            embedding, position = self._thinker.embed([token]), sequence.next_position()
            output = yield from sequence.decode(embedding)
            state = output.hidden + embedding
            slot.extend(torch.cat([torch.tensor([[token]]), position]), state)
            self._reply_states.append(state[0])

    def spoken_state(self, index: int) -> Steps[Tensor | None]:
        """The state of the reply's token `index`, once known. None where the speech has no such token.

        The last token is never fed, so never spoken. Nor is any part of a stop string.
        """

        def known() -> int:
            fed = len(self._reply_states)
            return min(fed, self.transcript.released_tokens) if self._has_stops else fed

        if index >= known() and not self.finish_reason:
            yield Until(lambda: index < known() or self.finish_reason)
        return self._reply_states[index] if index < known() else None

    def _accept(self, token: int) -> str:
        """Records the token, and returns the text that it releases."""
        self.token_ids.append(token)
        is_end = token in self._end_tokens
        text = "" if is_end else self.transcript.add(token)
        if is_end or self.transcript.stopped or len(self.token_ids) == self._limit:
            text += self.transcript.finish()
            self.finish_reason = "stop" if is_end or self.transcript.stopped else "length"
        return text
