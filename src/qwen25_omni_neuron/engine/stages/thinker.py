"""The stage that writes the reply's text."""

import torch
from torch import Tensor

from qwen25_omni_neuron.components.calls import Steps
from qwen25_omni_neuron.engine.channels import Channel
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import DEFAULT_MAX_NEW_TOKENS, Options
from qwen25_omni_neuron.engine.outputs import TextDelta, TokenLogprob
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.engine.sampling.detokenizer import Detokenizer
from qwen25_omni_neuron.engine.sampling.logprobs import logprob_of
from qwen25_omni_neuron.engine.sampling.sampler import Sampler
from qwen25_omni_neuron.engine.stages.sequence import Sequence
from qwen25_omni_neuron.inputs.types import Prompt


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
        min_p=options.min_p,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        logit_bias=options.logit_bias,
    )
    detokenizer, fed = Detokenizer(tokenizer.backend_tokenizer, options.stop), []
    end_tokens = () if options.ignore_eos else model.config.prompt.eos_token_ids or (tokenizer.eos_token_id,)
    logprobs: list[TokenLogprob] = []
    request.logprobs, sent = logprobs if options.logprobs else None, 0
    limit = options.max_new_tokens or min(DEFAULT_MAX_NEW_TOKENS, model.settings.max_model_len - len(prompt))
    while True:
        request.token_ids.append(token := sample(output.logits))
        if options.logprobs and token not in end_tokens:
            logprobs.append(
                logprob_of(token, output.logits.numpy(), options.top_logprobs, tokenizer.backend_tokenizer)
            )
        text = "" if token in end_tokens else detokenizer.add(token)
        if token in end_tokens or detokenizer.stopped or len(request.token_ids) == limit:
            text += detokenizer.finish()
            request.finish_reason = "stop" if token in end_tokens or detokenizer.stopped else "length"
        request.mark("first_token")
        if text or (request.finish_reason and logprobs[sent:]):
            request.sink(TextDelta(text, tuple(logprobs[sent:])))
            sent = len(logprobs)
        if not request.finish_reason:
            embedding = thinker.embed([token])
            position, output = yield from sequence.decode(embedding)
            slot.extend(torch.cat([torch.tensor([[token]]), position]), output.hidden + embedding)
            fed.append(slot.states[-1][0])
        states.items += fed[len(states.items) : detokenizer.released_tokens if options.stop else None]
        if request.finish_reason:
            request.text, states.closed = detokenizer.text, True
            return
