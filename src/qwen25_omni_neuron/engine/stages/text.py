"""The first stages: the encoders, then the Thinker."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from qwen25_omni_neuron.components.decoder.runner import Run, RunOutput
from qwen25_omni_neuron.components.steps import Steps
from qwen25_omni_neuron.engine.events import FinishReason
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import DEFAULT_MAX_NEW_TOKENS, Options
from qwen25_omni_neuron.engine.sampling import Sampler
from qwen25_omni_neuron.engine.stages.decoding import Sequence
from qwen25_omni_neuron.engine.tasks import Until
from qwen25_omni_neuron.engine.transcript import Transcript
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.types import Prompt, Span


class TextStage:
    def __init__(self, model: Model, prompt: Prompt, options: Options, generator: torch.Generator) -> None:
        self.prompt = prompt
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        tokenizer = model.prompts.tokenizer
        self.transcript = Transcript(partial(tokenizer.decode, skip_special_tokens=True), options.stops)
        # What the Talker hears of each token that the Thinker was fed: its final state plus its embedding.
        self.prompt_states: list[Tensor] = []
        self._reply_states: list[Tensor] = []

        self._thinker = model.runner("thinker")
        self._encoders = {span: model.runner(encoder_of(span)) for span in prompt.spans}
        self._embeddings: Tensor | None = None
        self._is_text = torch.ones(len(prompt), 1, dtype=torch.bool)
        for span in prompt.spans:
            self._is_text[span.rows] = False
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

    def encode(self) -> Steps[None]:
        embeddings = self._thinker.embed(self.prompt.token_ids)
        for span, encoder in self._encoders.items():
            encoded = yield from encoder.encode(span.media)
            # A NaN would stay in the slot's cache, and a mask does not hide it from the next request.
            if not encoded.isfinite().all():
                raise InputError(
                    f"One {span.modality} item encodes to NaN or infinity. Check its values.",
                    code="invalid_media",
                )
            embeddings[span.rows] = encoded.to(embeddings.dtype)
        self._embeddings = embeddings

    def think(self, slot: int, on_token: Callable[[str], None]) -> Steps[None]:
        yield Until(lambda: self._embeddings is not None)
        assert self._embeddings is not None
        sequence = Sequence(self._thinker, slot, self.prompt.positions)
        output = yield from sequence.prefill((self._embeddings,), self._keep_prompt_states)
        self._embeddings = None
        while True:
            token = self._sampler(output.logits)
            on_token(self._accept(token))
            if self.finish_reason:
                return
            embedding = self._thinker.embed([token])
            output = yield from sequence.decode(embedding)
            self._reply_states.append((output.hidden + embedding)[0])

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

    def _keep_prompt_states(self, run: Run, output: RunOutput) -> None:
        assert output.hidden is not None
        # An encoder's output is not added, only a real token's embedding.
        self.prompt_states.append(
            output.hidden + run.inputs[0] * self._is_text[run.start : run.start + len(run)]
        )

    def _accept(self, token: int) -> str:
        """Records the token, and returns the text that it releases."""
        self.token_ids.append(token)
        is_end = token in self._end_tokens
        text = "" if is_end else self.transcript.add(token)
        if is_end or self.transcript.stopped or len(self.token_ids) == self._limit:
            text += self.transcript.finish()
            self.finish_reason = "stop" if is_end or self.transcript.stopped else "length"
        return text


def encoder_of(span: Span) -> str:
    return "audio" if span.modality == "audio" else "vision"
