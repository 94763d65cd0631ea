"""The stage that puts a prompt in the caches before its reply is asked for."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from qwen25_omni_neuron.components.calls import Work
from qwen25_omni_neuron.components.decoder.runner import RunOutput
from qwen25_omni_neuron.engine.channels import Channel
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.engine.stages.sequence import Sequence
from qwen25_omni_neuron.engine.stages.thinker import prefill_chunk
from qwen25_omni_neuron.inputs.types import Prompt


def fill_caches(
    request: Request, model: Model, prompt: Prompt, row_ids: Tensor, embeddings: Channel[Tensor]
) -> Work[None]:
    """Prefills the Thinker, and for speech the Talker."""
    lease, talker_lease = request.leases["thinker"], request.leases.get("talker")
    thinker = Sequence(
        model.runner("thinker"), lease, prompt.positions, wants_hidden=bool(talker_lease), checks_chunks=True
    )
    yield from embeddings.wait_for(1)
    next_chunk = partial(prefill_chunk, thinker, embeddings.items.pop(), row_ids[0, lease.cached :] >= 0)
    if (yield from _fill(thinker, next_chunk)) and talker_lease:
        talker = Sequence(
            runner := model.runner("talker"), talker_lease, prompt.positions, checks_chunks=True
        )
        inputs = runner.prompt_inputs(lease.states(talker_lease.cached, len(prompt)))

        def next_talker_chunk() -> Work[Any]:
            return (yield from talker.prefill_chunk(*inputs))[1]

        yield from _fill(talker, next_talker_chunk)


def _fill(sequence: Sequence, next_chunk: Callable[[], Work[RunOutput]]) -> Work[bool]:
    """Prefills the prompt, and confirms each chunk as it ends, since the request may stop at any time.

    Returns False at logits that are not finite. The reply will meet those too, and report them.
    """
    while sequence.prompt_left:
        if not (yield from next_chunk()).logits.isfinite().all():
            return False
        sequence.lease.confirm_prompt(sequence.length)
    return True
