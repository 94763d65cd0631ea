"""The stages that decode: the Thinker writes the text, and the Talker turns its states into speech codes."""

import torch
from torch import Tensor

from qwen25_omni_neuron.components.calls import Call, Steps
from qwen25_omni_neuron.components.decoder.runner import DecoderRunner, Run, RunOutput
from qwen25_omni_neuron.engine.channels import Channel
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import DEFAULT_MAX_NEW_TOKENS, Options
from qwen25_omni_neuron.engine.outputs import TextDelta
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.engine.sampling.detokenizer import Detokenizer
from qwen25_omni_neuron.engine.sampling.sampler import Sampler
from qwen25_omni_neuron.inputs.types import Prompt


class Sequence:
    """One request's place in a decoder's slot."""

    def __init__(self, runner: DecoderRunner, slot: int, positions: Tensor, cached: int) -> None:
        """`positions` are the whole prompt's, of which the slot already holds `cached` rows."""
        self._runner, self._slot, self._positions, self._length = runner, slot, positions, cached
        # Generated tokens count on from the prompt's highest position, which need not be its last.
        self._position_offset = int(positions.max()) + 1 - positions.shape[1]

    @property
    def prompt_left(self) -> int:
        """How many rows of the prompt are still to prefill."""
        return self._positions.shape[1] - self._length

    def prefill_chunk(self, *inputs: Tensor) -> Steps[tuple[slice, RunOutput]]:
        """Runs the next chunk of the whole prompt's `inputs`, and says which rows those were."""
        rows = slice(self._length, self._length + self._runner.chunk_length(self._length, self.prompt_left))
        return rows, (yield from self._run(tuple(each[rows] for each in inputs), self._positions[:, rows]))

    def decode(self, *inputs: Tensor) -> Steps[tuple[Tensor, RunOutput]]:
        """Runs one more token, and says which position it had."""
        position = torch.full((3, 1), self._length + self._position_offset)
        return position, (yield from self._run(inputs, position))

    def _run(self, inputs: tuple[Tensor, ...], positions: Tensor) -> Steps[RunOutput]:
        output = yield Call(self._runner, Run(self._slot, self._length, inputs, positions))
        self._length += positions.shape[1]
        return output


def think(
    request: Request,
    model: Model,
    prompt: Prompt,
    options: Options,
    generator: torch.Generator,
    embeddings: Channel[Tensor],
    states: Channel[Tensor],
) -> Steps[None]:
    """Sends the reply's text, and writes a state for each of its tokens that is to be spoken.

    A state is a row's last hidden state, plus its embedding where it is a real token. The last token is never
    fed, so it is never spoken. Nor is any part of a stop string.
    """
    thinker, tokenizer, slot, row_ids = (
        model.runner("thinker"),
        model.prompts.tokenizer,
        request.slot,
        request.row_ids,
    )
    assert slot is not None and row_ids is not None
    sequence = Sequence(thinker, slot.index, prompt.positions, slot.rows)
    yield from embeddings.wait_for(1)
    inputs = embeddings.items.pop()
    while sequence.prompt_left:
        rows, output = yield from sequence.prefill_chunk(inputs)
        slot.extend(row_ids[:, rows], output.hidden + inputs[rows] * (row_ids[0, rows, None] >= 0))
    del inputs

    sample = Sampler(
        generator,
        temperature=options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
        repetition_penalty=options.repetition_penalty,
        history=prompt.token_ids.tolist(),
    )
    detokenizer, fed = Detokenizer(tokenizer.backend_tokenizer, options.stop), []
    end_tokens = model.config.prompt.eos_token_ids or (tokenizer.eos_token_id,)
    limit = options.max_new_tokens or min(DEFAULT_MAX_NEW_TOKENS, model.settings.max_model_len - len(prompt))
    while True:
        request.token_ids.append(token := sample(output.logits))
        text = "" if token in end_tokens else detokenizer.add(token)
        if token in end_tokens or detokenizer.stopped or len(request.token_ids) == limit:
            text += detokenizer.finish()
            request.finish_reason = "stop" if token in end_tokens or detokenizer.stopped else "length"
        request.mark("first_token")
        if text:
            request.sink(TextDelta(text))
        if not request.finish_reason:
            embedding = thinker.embed([token])
            position, output = yield from sequence.decode(embedding)
            slot.extend(torch.cat([torch.tensor([[token]]), position]), output.hidden + embedding)
            fed.append(slot.states[-1][0])
        states.items += fed[len(states.items) : detokenizer.released_tokens if options.stop else None]
        if request.finish_reason:
            request.text, states.closed = detokenizer.text, True
            return


def talk(
    request: Request,
    model: Model,
    prompt: Prompt,
    options: Options,
    generator: torch.Generator,
    states: Channel[Tensor],
    codes: Channel[int],
) -> Steps[None]:
    """Writes speech codes. While the text lasts, each one needs the state of one more token."""
    talker, slot = model.runner("talker"), request.slot
    first_state, config = (yield from states.get(0)), talker.config
    assert slot is not None
    if first_state is None:
        request.speech_finish_reason, codes.closed = request.finish_reason, True
        return
    voice, text_end, text_pad = model.runner("thinker").embed(
        [
            model.weights.voice(options.voice).token_id,
            config.tts_text_end_token_id,
            config.tts_text_pad_token_id,
        ]
    )
    inputs, positions = talker.opening(
        torch.cat(slot.states)[: len(prompt)], prompt.positions, voice, first_state
    )
    sequence = Sequence(talker, slot.index, positions, slot.talker_rows)
    while sequence.prompt_left:
        _, output = yield from sequence.prefill_chunk(*inputs)
    slot.talker_rows = len(prompt)  # a follow-up has no use for the voice and the codes after them
    del inputs

    end_codes = (config.tts_codec_pad_token_id, config.tts_codec_end_token_id)
    # The Talker's vocabulary is larger than the DiT's. The reference bars only the start code, and crashes
    # on the rest.
    unknown_to_dit = range(model.runner("dit").config.num_codes, config.vocab_size)
    sample = Sampler(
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
        forbidden=[code for code in unknown_to_dit if code not in end_codes],
    )
    # The reference drops the last code, even where the limit ended the speech. So do we.
    while (code := sample(output.logits)) not in end_codes and len(
        codes.items
    ) + 1 < options.max_speech_tokens:
        codes.items.append(code)
        state = yield from states.get(len(codes.items))
        if state is None:
            state = text_end if len(codes.items) == len(states.items) else text_pad
        _, output = yield from sequence.decode(torch.tensor([code], dtype=torch.int32), state[None])
    request.speech_finish_reason, codes.closed = "stop" if code in end_codes else "length", True
