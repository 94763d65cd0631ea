"""A text completion's `logprobs`: four lists, with an entry for each token."""

import codecs
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from qwen25_omni_neuron.engine.outputs import TokenLogprob
from qwen25_omni_neuron.engine.sampling.logprobs import token_bytes

Json = dict[str, Any]
_Scored = tuple[int, float | None, Iterable[tuple[int, float]]]  # a token, its logprob, and the likeliest


class LogprobLists:
    """Lists one choice's tokens as they come, and counts where each begins in its text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._bytes = cache(partial(token_bytes, tokenizer=tokenizer))
        self._unwritten = {id for id, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        self._decoder, self._offset = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def of_prompt(self, token_ids: list[int], scores: np.ndarray, echo: str) -> Json:
        """Returns the lists for an echoed prompt. Its first token has no log probability."""
        logprobs, ids, top = (scores[name].tolist() for name in ("logprob", "top_ids", "top_logprobs"))
        rest = zip(token_ids[1:], logprobs, map(zip, ids, top), strict=True)
        lists = self._lists([(token_ids[0], None, ()), *rest], unwritten=set())
        self._decoder.reset()
        self._offset = len(echo)
        return lists

    def of_reply(self, tokens: Iterable[TokenLogprob]) -> Json:
        """Returns the lists for generated tokens. Special tokens are listed, though the text omits them."""
        scored = (
            (each.token_id, each.logprob, [(top.token_id, top.logprob) for top in each.top_logprobs])
            for each in tokens
        )
        return self._lists(scored, self._unwritten)

    def _lists(self, tokens: Iterable[_Scored], unwritten: set[int]) -> Json:
        lists: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, likeliest in tokens:
            top: dict[str, float | None] = {}
            for other, its_logprob in (*likeliest, (token, logprob)):
                top.setdefault(self._name(other), its_logprob)
            lists["tokens"].append(self._name(token))
            lists["token_logprobs"].append(logprob)
            lists["top_logprobs"].append(None if logprob is None else top)
            lists["text_offset"].append(self._offset)
            if token not in unwritten:
                self._offset += len(self._decoder.decode(self._bytes(token)))
        return lists

    def _name(self, token: int) -> str:
        """Returns a token's text. A partial character is spelled in bytes, as at OpenAI, to stay unique."""
        try:
            return self._bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(token))
