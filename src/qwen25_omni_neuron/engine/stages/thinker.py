"""The stage that writes the reply's text."""

from collections.abc import Callable

import torch
from torch import Tensor

from qwen25_omni_neuron.components.calls import Work
from qwen25_omni_neuron.components.decoder.runner import RunOutput
from qwen25_omni_neuron.engine.cache.leases import ids_of
from qwen25_omni_neuron.engine.channels import Channel
from qwen25_omni_neuron.engine.grammar.parser import ReplyParser
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.outputs import TextDelta, TokenLogprob
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.engine.sampling.logprobs import logprob_of
from qwen25_omni_neuron.engine.sampling.sampler import Sampler
from qwen25_omni_neuron.engine.stages.passages import ReplyCutter
from qwen25_omni_neuron.engine.stages.sequence import Sequence
from qwen25_omni_neuron.inputs.types import Prompt


def prefill(sequence: Sequence, embeddings: Tensor, is_token: Tensor) -> Work[RunOutput]:
    """Runs the rows that the cache lacks, given their embeddings. Returns the last chunk's output."""
    while sequence.prompt_left:
        output = yield from prefill_chunk(sequence, embeddings, is_token)
    return output


def prefill_chunk(sequence: Sequence, embeddings: Tensor, is_token: Tensor) -> Work[RunOutput]:
    """Runs the next chunk of the rows that the cache lacks, and for speech keeps their states.

    A state is a row's last hidden state, plus its embedding where it is a real token.
    """
    start = sequence.length
    rows, output = yield from sequence.prefill_chunk(embeddings)
    if sequence.wants_hidden:
        sequence.lease.write_states(start, output.hidden + embeddings[rows] * is_token[rows, None])
    return output


def text_limit(model: Model, prompt: Prompt, options: Options) -> int:
    """The most tokens that the reply may have."""
    return options.text_limit(model.settings.max_model_len - len(prompt))


def think(
    request: Request,
    model: Model,
    prompt: Prompt,
    row_ids: Tensor,
    options: Options,
    parser: ReplyParser,
    generator: torch.Generator,
    embeddings: Channel[Tensor],
    cutter: ReplyCutter | None,
    read_prompt: Callable[[Sequence, Tensor, Tensor], Work[RunOutput]] = prefill,
) -> Work[None]:
    """Sends the reply's text and tool calls, and gives `cutter` a state for each token that is to be spoken.

    The last token is never fed, so it is never spoken. Nor is any part of a stop string or of a call.
    """
    thinker, tokenizer, lease = model.runner("thinker"), model.prompts.tokenizer, request.leases["thinker"]
    sequence = Sequence(thinker, lease, prompt.positions, wants_hidden=request.speaks)
    yield from embeddings.wait_for(1)
    new_ids = row_ids[:, lease.cached :]
    output = yield from read_prompt(sequence, embeddings.items.pop(), new_ids[0] >= 0)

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
    limit = text_limit(model, prompt, options)
    while True:
        request.token_ids.append(token := sample(output.logits, parser.allowed()))
        lease.confirm(ids_of(new_ids))  # the sampler has refused logits that are not finite
        if options.logprobs and (options.scores_end_token or not parser.is_end(token)):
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
            position, output = yield from sequence.decode(embedding)
            new_ids = torch.cat([torch.tensor([[token]]), position])
            if request.speaks:
                lease.write_states(sequence.length - 1, state := output.hidden + embedding)
                fed.append(state[0])
        if cutter:  # speech does not wait for the calls
            is_last = parser.calling or bool(request.finish_reason)
            cutter.update(request.token_ids, fed[: parser.spoken_tokens], is_last)
        if request.finish_reason:
            request.text, request.tool_calls = parser.text, parser.tool_calls
            request.warnings += parser.warnings
            return
