"""The stage that writes the reply's text."""

import torch
from torch import Tensor

from qwen25_omni_neuron.components.calls import Steps
from qwen25_omni_neuron.components.decoder.runner import RunOutput
from qwen25_omni_neuron.engine.channels import Channel
from qwen25_omni_neuron.engine.grammar.parser import ReplyParser
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import DEFAULT_MAX_NEW_TOKENS, Options
from qwen25_omni_neuron.engine.outputs import TextDelta, TokenLogprob
from qwen25_omni_neuron.engine.prefix_cache import Slot
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.engine.sampling.logprobs import logprob_of
from qwen25_omni_neuron.engine.sampling.sampler import Sampler
from qwen25_omni_neuron.engine.stages.sequence import Sequence
from qwen25_omni_neuron.inputs.types import Prompt


def prefill(sequence: Sequence, slot: Slot, row_ids: Tensor, embeddings: Tensor) -> Steps[RunOutput]:
    """Runs the rows that the slot lacks, records them there, and returns the last chunk's output.

    `embeddings` are those rows' alone. A state is a row's last hidden state, plus its embedding where it is
    a real token.
    """
    new_ids = row_ids[:, slot.rows :]
    while sequence.prompt_left:
        rows, output = yield from sequence.prefill_chunk(embeddings)
        states = None
        if sequence.wants_hidden:
            is_token = new_ids[0, rows, None] >= 0
            states = output.hidden + embeddings[rows] * is_token
        slot.extend(new_ids[:, rows], states)
    return output


def think(
    request: Request,
    model: Model,
    prompt: Prompt,
    options: Options,
    parser: ReplyParser,
    generator: torch.Generator,
    embeddings: Channel[Tensor],
    states: Channel[Tensor],
    codes: Channel[int],
) -> Steps[None]:
    """Sends the reply's text and tool calls, and writes a state for each token that is to be spoken.

    The last token is never fed, so it is never spoken. Nor is any part of a stop string or of a call.
    """
    thinker, tokenizer, slot, row_ids = (
        model.runner("thinker"),
        model.prompts.tokenizer,
        request.slot,
        request.row_ids,
    )
    assert slot is not None and row_ids is not None
    sequence = Sequence(thinker, slot.index, prompt.positions, slot.rows, wants_hidden=request.speaks)
    yield from embeddings.wait_for(1)
    output = yield from prefill(sequence, slot, row_ids, embeddings.items.pop())

    sample = Sampler(
        generator,
        thinker.config.vocab_size,
        temperature=options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
        repetition_penalty=options.repetition_penalty,
        history=prompt.token_ids.tolist(),
        forbidden=parser.forbidden,
        min_p=options.min_p,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        logit_bias=options.logit_bias,
    )
    fed: list[Tensor] = []
    logprobs: list[TokenLogprob] = []
    request.logprobs, sent = logprobs if options.logprobs else None, 0
    limit = options.max_new_tokens or min(DEFAULT_MAX_NEW_TOKENS, model.settings.max_model_len - len(prompt))
    while True:
        request.token_ids.append(token := sample(output.logits, parser.allowed()))
        if options.logprobs and not parser.is_end(token):
            logprobs.append(
                logprob_of(token, output.logits.numpy(), options.top_logprobs, tokenizer.backend_tokenizer)
            )
        text, call_deltas = parser.add(token, is_last=len(request.token_ids) == limit)
        request.finish_reason = parser.finish_reason
        request.mark("first_token")
        if text or (request.finish_reason and logprobs[sent:]):
            request.sink(TextDelta(text, tuple(logprobs[sent:])))
            sent = len(logprobs)
        for delta in call_deltas:
            request.sink(delta)
        if not request.finish_reason:
            embedding = thinker.embed([token])
            # The Talker reads one state for each code, and the next sound needs only so many codes.
            position, output = yield from sequence.decode(
                embedding, is_early=len(states.items) >= codes.wanted
            )
            state = None
            if request.speaks:
                state = output.hidden + embedding
                fed.append(state[0])
            slot.extend(torch.cat([torch.tensor([[token]]), position]), state)
        states.items += fed[len(states.items) : parser.spoken_tokens]
        states.closed = parser.calling or bool(request.finish_reason)  # so speech does not wait for the calls
        if request.finish_reason:
            request.text, request.tool_calls = parser.text, parser.tool_calls
            request.warnings += parser.warnings
            return
