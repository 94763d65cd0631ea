"""The log probabilities of a reply's tokens."""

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
        data = _bytes_of(tokenizer.id_to_token(index) or "")  # the logits are wider than the tokenizer
        return TokenLogprob(
            index, data.decode(errors="replace"), tuple(data), float(logits[index]) - total, top
        )

    return described(token, tuple(map(described, likeliest(logits, alternatives))))


def _bytes_of(spelling: str) -> bytes:
    """A byte-level token is spelled with a character for each byte. An added token may be plain text."""
    return (
        bytes(map(_BYTE_OF.__getitem__, spelling)) if set(spelling) <= _BYTE_OF.keys() else spelling.encode()
    )
