"""The stages that decode: the Thinker writes the text, and the Talker turns its states into speech codes."""

import numpy as np
import torch
from torch import Tensor

from qwen25_omni_neuron.components.calls import Call, Steps
from qwen25_omni_neuron.components.decoder.runner import DecoderRunner, Run, RunOutput
from qwen25_omni_neuron.components.talker import sampling
from qwen25_omni_neuron.components.talker.graph import NO_CODE, STEPS
from qwen25_omni_neuron.components.talker.runner import StepsRun, TalkerRunner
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
        position = self._next_positions(1)
        return position, (yield from self._run(inputs, position))

    def _next_positions(self, count: int) -> Tensor:
        first = self._length + self._position_offset
        return torch.from_numpy(np.array([range(first, first + count)] * 3))

    def _run(self, inputs: tuple[Tensor, ...], positions: Tensor) -> Steps[RunOutput]:
        output = yield Call(self._runner, Run(self._slot, self._length, inputs, positions))
        self._length += positions.shape[1]
        return output


class Speech(Sequence):
    """A request's place in the Talker, and the sampler of its codes."""

    _runner: TalkerRunner

    def __init__(
        self, runner: TalkerRunner, slot: int, positions: Tensor, cached: int, sampler: Sampler
    ) -> None:
        super().__init__(runner, slot, positions, cached)
        self._sampler = sampler

    @property
    def takes_steps(self) -> bool:
        """Whether there is a graph for `several_codes` at this length."""
        return self._runner.takes_steps(self._length)

    def one_code(self, code: int, state: Tensor) -> Steps[list[int]]:
        """Feeds the last code, and draws the next on the host."""
        _, output = yield from self.decode(_as_input([code]), state)
        return [self._sampler(output.logits)]

    def several_codes(self, code: int, states: Tensor) -> Steps[list[int]]:
        """Feeds the last code, and lets the graph draw up to `STEPS` more. They are those of `one_code`."""
        inputs, sampler = (_as_input([code] + [NO_CODE] * (STEPS - 1)), states), self._sampler
        place = self._slot, self._length, inputs, self._next_positions(STEPS)
        run = StepsRun(*place, sampler.penalties, sampler.next_draws(STEPS), sampler.temperature)
        codes = (yield Call(self._runner, run)).codes
        sampler.accept(codes)
        self._length += len(codes)  # any rows after these are written again before they are read
        return codes or (yield from self.one_code(code, states[:1]))


def _as_input(codes: list[int]) -> Tensor:
    return torch.from_numpy(np.array(codes, np.int32))  # several times as fast as torch.tensor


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
        thinker.config.vocab_size,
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
    end_codes = (config.tts_codec_pad_token_id, config.tts_codec_end_token_id)
    sample = _code_sampler(model, generator, options.speech_temperature, end_codes)
    speech = Speech(talker, slot.index, positions, slot.talker_rows, sample)
    while speech.prompt_left:
        _, output = yield from speech.prefill_chunk(*inputs)
    slot.talker_rows = len(prompt)  # a follow-up has no use for the voice and the codes after them
    del inputs

    # The reference drops the last code, even where the limit ended the speech. So do we.
    limit, drawn = options.max_speech_tokens - 1, [sample(output.logits)]
    ending, padding = torch.stack([text_end, *[text_pad] * (STEPS - 1)]), text_pad.repeat(STEPS, 1)
    while True:
        for code in drawn:
            if code in end_codes or len(codes.items) == limit:
                request.speech_finish_reason, codes.closed = "stop" if code in end_codes else "length", True
                return
            codes.items.append(code)
        count = len(codes.items)
        if not states.closed:
            yield from states.wait_for(count + 1)
        after_text = ending if count == len(states.items) else padding
        if count < len(states.items):
            drawn = yield from speech.one_code(code, states.items[count][None])
        # A call ends on a multiple of STEPS, as every DiT tile does, so no tile waits for a later code.
        elif count % STEPS == 0 and count + STEPS <= options.max_speech_tokens and speech.takes_steps:
            drawn = yield from speech.several_codes(code, after_text)
        else:
            drawn = yield from speech.one_code(code, after_text[:1])


def _code_sampler(
    model: Model, generator: torch.Generator, temperature: float, end_codes: tuple[int, ...]
) -> Sampler:
    config = model.runner("talker").config
    # The Talker's vocabulary is larger than the DiT's. The reference bars only the start code, and crashes
    # on the rest.
    unknown_to_dit = range(model.runner("dit").config.num_codes, config.vocab_size)
    return Sampler(
        generator,
        config.vocab_size,
        temperature=temperature,
        top_k=sampling.TOP_K,
        top_p=sampling.TOP_P,
        repetition_penalty=sampling.REPETITION_PENALTY,
        history=[
            config.tts_codec_mask_token_id,
            config.tts_codec_pad_token_id,
            config.tts_codec_start_token_id,
        ],
        forbidden=[code for code in unknown_to_dit if code not in end_codes],
    )
