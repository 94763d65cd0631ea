"""Makes a random stand-in write a given reply."""

import json
from contextlib import contextmanager
from unittest.mock import patch

from qwen25_omni_neuron.engine.sampling.sampler import Sampler


def tool_call(name, arguments):
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


@contextmanager
def preferring(omni, *pieces):
    """Raises the logits of these tokens in turn, and then the end token's. The mask still decides."""
    tokenizer, sample = omni.engine.model.prompts.tokenizer, Sampler.__call__
    script = iter([token for piece in pieces for token in tokenizer.encode(piece)])

    def biased(sampler, logits, *allowed):
        if allowed:  # the Talker passes none
            logits = logits.clone()
            logits[next(script, tokenizer.eos_token_id)] += 1000
        return sample(sampler, logits, *allowed)

    with patch.object(Sampler, "__call__", biased):
        yield
