"""The stages that give the log probabilities of given tokens: a prompt's own, or those of each choice."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from qwen25_omni_neuron.components.calls import Work
from qwen25_omni_neuron.components.decoder.runner import NOT_RETURNED, RunOutput
from qwen25_omni_neuron.components.thinker.runner import ScoresRun, ThinkerRunner, empty_scores
from qwen25_omni_neuron.engine.cache.leases import ids_of
from qwen25_omni_neuron.engine.channels import Channel
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.outputs import PromptLogprobs
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.engine.sampling.choice import likeliest, log_total
from qwen25_omni_neuron.engine.sampling.sampler import check_finite
from qwen25_omni_neuron.engine.stages.sequence import Sequence
from qwen25_omni_neuron.engine.stages.thinker import prefill
from qwen25_omni_neuron.inputs.types import Prompt

UNLIKELY = 0.01
UNLIKELY_WARNING = (
    f"The reply has less than a {UNLIKELY:.0%} chance of starting as any choice does, so their shares say "
    "little. Name the choices in the prompt, and check their case and leading spaces."
)


def score_choices(
    request: Request,
    model: Model,
    prompt: Prompt,
    row_ids: Tensor,
    choices: list[list[int]],
    embeddings: Channel[Tensor],
    logprobs: list[float],
) -> Work[None]:
    """Prefills the prompt once, and appends each choice's log probability as the start of the reply."""
    thinker, lease = model.runner("thinker"), request.leases["thinker"]
    sequence, new_ids = Sequence(thinker, lease, prompt.positions), row_ids[:, lease.cached :]
    yield from embeddings.wait_for(1)
    logits = (yield from prefill(sequence, embeddings.items.pop(), new_ids[0] >= 0)).logits.numpy()
    check_finite(logits)
    lease.confirm(ids_of(new_ids))
    request.mark("first_token")
    total = log_total(logits)
    if np.exp(logits[list({ids[0] for ids in choices})] - total).sum() < UNLIKELY:
        request.warnings.append(UNLIKELY_WARNING)
    for ids in map(torch.tensor, choices):
        # Each choice writes over the rows of the one before. They are not confirmed, so nobody reuses them.
        branch = sequence.branch(len(ids) - 1)
        rest, _ = yield from _score_rows(thinker, branch, thinker.embed(ids[:-1]), ids[1:], 0)
        logprobs.append(float(logits[int(ids[0])]) - total + float(rest["logprob"].sum()))


def score_prompt(
    request: Request,
    model: Model,
    prompt: Prompt,
    options: Options,
    known: np.ndarray,
    sequence: Sequence,
    embeddings: Tensor,
    _is_token: Tensor,
) -> Work[RunOutput]:
    """Does the work of `prefill`, and sends the prompt's log probabilities. `known` has the cached rows'."""
    cached, alternatives = sequence.length, options.top_logprobs
    next_ids = prompt.token_ids.roll(-1)[cached:]  # the last row has no next token, and its score is dropped
    new, logits = yield from _score_rows(
        model.runner("thinker"), sequence, embeddings, next_ids, alternatives
    )
    scores = np.concatenate([known[:cached], new[:-1]])
    model.score_cache.keep(prompt.token_ids, alternatives, options.scope(), scores)
    request.sink(PromptLogprobs(scores))
    return RunOutput(logits, NOT_RETURNED)


def _score_rows(
    thinker: ThinkerRunner, sequence: Sequence, embeddings: Tensor, next_ids: Tensor, alternatives: int
) -> Work[tuple[np.ndarray, Tensor]]:
    """Runs the rows that a sequence has left. Returns their scores, and the logits after the last."""
    parts, logits = [empty_scores(0, alternatives)], NOT_RETURNED
    while left := sequence.prompt_left:
        count, ids = thinker.scores_length(sequence.length, left), next_ids[-left:]
        if count == 1:
            logits = (yield from sequence.feed(1, (embeddings,))).logits
            parts.append(_scores_of(logits.numpy(), int(ids[0]), alternatives))
        else:
            kind = partial(ScoresRun, next_ids=ids[:count], alternatives=alternatives)
            output = yield from sequence.feed(count, (embeddings,), count == left, kind)
            check_finite(output.scores["logprob"])
            parts.append(output.scores)
            logits = output.logits
    return np.concatenate(parts), logits


def _scores_of(logits: np.ndarray, next_id: int, alternatives: int) -> np.ndarray:
    check_finite(logits)
    scores, total, top = empty_scores(1, alternatives), log_total(logits), likeliest(logits, alternatives)
    scores[0] = float(logits[next_id]) - total, top, logits[top].astype(float) - total
    return scores
