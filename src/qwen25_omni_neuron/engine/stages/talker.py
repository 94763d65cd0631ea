"""The stage that turns the Thinker's states into speech codes."""

import itertools

import numpy as np
import torch
from torch import Tensor

from qwen25_omni_neuron.components.buckets import CODES_PER_CALL, MAX_SPEECH_TOKENS
from qwen25_omni_neuron.components.calls import Call, Work
from qwen25_omni_neuron.components.talker import sampling
from qwen25_omni_neuron.components.talker.graph import NO_CODE
from qwen25_omni_neuron.components.talker.runner import StepsRun, TalkerRunner
from qwen25_omni_neuron.engine.cache.leases import Lease
from qwen25_omni_neuron.engine.channels import Channel
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.engine.sampling.sampler import Sampler
from qwen25_omni_neuron.engine.stages.passages import Passage, Passages
from qwen25_omni_neuron.engine.stages.sequence import Sequence
from qwen25_omni_neuron.inputs.types import Prompt


class TalkerSequence(Sequence):
    """A request's rows in the Talker, and the sampler of its codes."""

    _runner: TalkerRunner

    def __init__(
        self, runner: TalkerRunner, lease: Lease, positions: Tensor, held: int, sampler: Sampler
    ) -> None:
        super().__init__(runner, lease, positions, held=held)
        self._sampler = sampler

    @property
    def takes_steps(self) -> bool:
        """Whether there is a graph for `several_codes` at this length."""
        return self._runner.takes_steps(self.length)

    def one_code(self, code: int, state: Tensor) -> Work[list[int]]:
        """Feeds the last code, and draws the next on the host."""
        _, output = yield from self.decode(_as_input([code]), state)
        return [self._sampler(output.logits)]

    def several_codes(self, code: int, states: Tensor) -> Work[list[int]]:
        """Feeds the last code, and lets the graph draw up to `CODES_PER_CALL` more, as `one_code` would."""
        inputs, sampler = (_as_input([code] + [NO_CODE] * (CODES_PER_CALL - 1)), states), self._sampler
        place = (
            self.lease.blocks(self.length + CODES_PER_CALL),
            self.length,
            inputs,
            self._next_positions(CODES_PER_CALL),
        )
        run = StepsRun(
            *place,
            sampler.penalties,
            sampler.next_draws(CODES_PER_CALL),
            sampler.temperature,
            wants_logits=False,
        )
        codes = (yield Call(self._runner, run)).codes
        sampler.accept(codes)
        self.length += len(codes)  # any rows after these are written again before they are read
        return codes or (yield from self.one_code(code, states[:1]))


def _as_input(codes: list[int]) -> Tensor:
    return torch.from_numpy(np.array(codes, np.int32))  # several times as fast as torch.tensor


def passage_limit(limit: int | None) -> int:
    """The most codes in one run of the Talker, given the caller's own limit."""
    return min(limit or MAX_SPEECH_TOKENS, MAX_SPEECH_TOKENS)


def speech_rows(options: Options) -> int:
    """The most rows that follow a speech's prompt: the voice, the reply's first token, and the codes."""
    return 2 + passage_limit(options.max_speech_tokens)


def talk_through(
    request: Request,
    model: Model,
    prompt: Prompt,
    options: Options,
    generator: torch.Generator,
    passages: Passages,
    codes: Channel[int],
) -> Work[None]:
    """Speaks a reply's passages. Each follows the prompt's rows, in the place of the one before."""
    held = request.leases["talker"].cached
    for index in itertools.count():
        left = options.max_speech_tokens and options.max_speech_tokens - len(codes.items)
        if (passage := (yield from passages.get(index))) is None:
            break
        passages.begin(passage, len(codes.items))
        if (yield from passage.states.wait_for(1)):
            yield from talk(request, model, prompt, held, options, generator, passage, codes, left)
            held = len(prompt)
        if passage.reached_limit:
            break
    end_codes(passages, codes)


def end_codes(passages: Passages, codes: Channel[int]) -> None:
    """Says that the speech has no more codes."""
    codes.closed = passages.progress.codes_ended = True
    passages.note_text()


def talk(
    request: Request,
    model: Model,
    prompt: Prompt,
    held: int,
    options: Options,
    generator: torch.Generator,
    passage: Passage,
    codes: Channel[int],
    limit: int | None,
) -> Work[None]:
    """Appends a passage's codes. While its text lasts, each one needs the state of one more token.

    The Talker's cache has the prompt's first `held` rows. `limit` is what the caller allows.
    """
    talker, lease, states = model.runner("talker"), request.leases["talker"], passage.states
    config = talker.config
    voice, text_end, text_pad = model.runner("thinker").embed(
        [
            model.weights.voice(options.voice).token_id,
            config.tts_text_end_token_id,
            config.tts_text_pad_token_id,
        ]
    )
    inputs, positions = talker.opening(
        request.leases["thinker"].states(held, len(prompt)), prompt.positions, voice, states.items[0]
    )
    ends = (config.tts_codec_pad_token_id, config.tts_codec_end_token_id)
    sample = _code_sampler(model, generator, options.speech_temperature, ends)
    speech = TalkerSequence(talker, lease, positions, held, sample)
    while speech.prompt_left:
        _, output = yield from speech.prefill_chunk(*inputs)
    del inputs

    drawn = [sample(output.logits)]
    if held < len(prompt):
        lease.confirm_prompt(len(prompt))  # a follow-up has no use for the voice and the codes after it
    ending, padding = (
        torch.stack([text_end, *[text_pad] * (CODES_PER_CALL - 1)]),
        text_pad.repeat(CODES_PER_CALL, 1),
    )
    # A caller's limit that one passage can reach replaces our guard against runaway speech.
    is_known = options.max_speech_tokens is not None and options.max_speech_tokens <= MAX_SPEECH_TOKENS
    most = passage_limit(limit)
    while True:
        if states.closed and not is_known:
            most, is_known = (
                min(most, max(passage.most_codes(), len(states.items) + CODES_PER_CALL + 1)),
                True,
            )
        for code in drawn:
            # The reference drops the last code, even where the limit ended the speech. So do we.
            if code in ends or passage.codes == most - 1:
                passage.is_cut = code not in ends
                passage.reached_limit = passage.is_cut and most == limit
                return
            codes.items.append(code)
            passage.codes += 1
        count, request.progress.codes = passage.codes, len(codes.items)
        if not states.closed:
            yield from states.wait_for(count + 1)
        after_text = ending if count == len(states.items) else padding
        if count < len(states.items):
            drawn = yield from speech.one_code(code, states.items[count][None])
        # Calls end on a multiple of CODES_PER_CALL, as DiT tiles do, so no tile waits for a later code.
        elif len(codes.items) % CODES_PER_CALL == 0 and count + CODES_PER_CALL <= most and speech.takes_steps:
            drawn = yield from speech.several_codes(code, after_text)
        else:
            drawn = yield from speech.one_code(code, after_text[:1])


def _code_sampler(
    model: Model, generator: torch.Generator, temperature: float, end_codes: tuple[int, ...]
) -> Sampler:
    config, dit = model.runner("talker").config, model.weights.config_of("dit")
    # The Talker's vocabulary is larger than the DiT's. The reference bars only the start code, and crashes
    # on the rest.
    unknown_to_dit = range(dit.num_codes, config.vocab_size)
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
