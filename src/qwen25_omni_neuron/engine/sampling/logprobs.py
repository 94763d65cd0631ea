"""The log probabilities of a reply's tokens, and the probabilities of choices."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from qwen25_omni_neuron.engine.outputs import TokenLogprob
from qwen25_omni_neuron.engine.sampling.choice import likeliest, log_total

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


def logprob_of(token: int, logits: np.ndarray, alternatives: int, tokenizer: Tokenizer) -> TokenLogprob:
    """Describes a token that was chosen from these logits, with the likeliest `alternatives`."""
    total = log_total(logits)

    def described(index: int, top: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
        data = token_bytes(index, tokenizer)
        return TokenLogprob(
            index, data.decode(errors="replace"), tuple(data), float(logits[index]) - total, top
        )

    return described(token, tuple(map(described, likeliest(logits, alternatives))))


def token_bytes(token: int, tokenizer: Tokenizer) -> bytes:
    """The bytes that a token stands for."""
    spelling = tokenizer.id_to_token(token) or ""  # the logits are wider than the tokenizer
    # A byte-level token is spelled with a character for each byte. An added token may be plain text.
    return (
        bytes(map(_BYTE_OF.__getitem__, spelling)) if set(spelling) <= _BYTE_OF.keys() else spelling.encode()
    )


def probabilities(token_ids: Sequence[list[int]], logprobs: Sequence[float]) -> list[float]:
    """Each choice's share among the choices. A reply counts only for the longest choice that it starts with.

    Otherwise "1" would have all of the chance of "10" as well as its own, and "10" could never win.
    """
    chances = np.exp(np.array(logprobs) - max(logprobs))
    own, enclosing = chances.copy(), list[int]()
    for before, index in pairwise(sorted(range(len(token_ids)), key=token_ids.__getitem__)):
        enclosing = [
            at for at in (*enclosing, before) if token_ids[index][: len(token_ids[at])] == token_ids[at]
        ]
        if enclosing:
            own[enclosing[-1]] -= chances[index]
    own = own.clip(min=0)
    return (own / own.sum()).tolist()
