"""Keeps the log probabilities of prompts' tokens, without which a scored prompt could reuse no cached row."""

import hashlib
import threading
from collections.abc import Iterator
from itertools import takewhile

import numpy as np
from cachetools import LRUCache
from torch import Tensor

from qwen25_omni_neuron.components.thinker.runner import empty_scores
from qwen25_omni_neuron.engine.cache.scope import Scope
from qwen25_omni_neuron.layers.kv_cache import BLOCK_ROWS

CACHE_BYTES = 64 << 20


class ScoreCache:
    """The scores of whole blocks of text prompts. Any thread may call it."""

    def __init__(self) -> None:
        self._blocks = LRUCache[bytes, np.ndarray](CACHE_BYTES, getsizeof=lambda block: block.nbytes)
        self._lock = threading.Lock()

    def find(self, token_ids: Tensor, alternatives: int, scope: Scope | None) -> np.ndarray:
        """Returns the scores of as many of the prompt's first rows as it has."""
        names = list(_names(token_ids, alternatives, scope))
        with self._lock:
            found = [self._blocks[name] for name in takewhile(self._blocks.__contains__, names)]
        return np.concatenate([empty_scores(0, alternatives), *found])

    def keep(self, token_ids: Tensor, alternatives: int, scope: Scope | None, scores: np.ndarray) -> None:
        """Takes the scores of all of a prompt's rows but the last."""
        names = list(_names(token_ids, alternatives, scope))
        with self._lock:
            for index, name in enumerate(names):
                self._blocks[name] = scores[index * BLOCK_ROWS :][:BLOCK_ROWS].copy()


def _names(token_ids: Tensor, alternatives: int, scope: Scope | None) -> Iterator[bytes]:
    """A block's name covers every token up to the one after it, which its last row scores."""
    if scope:
        ids = token_ids.numpy()
        so_far = hashlib.sha256(scope.owner + bytes([alternatives]) + ids[:1].tobytes())
        for end in range(BLOCK_ROWS, len(ids), BLOCK_ROWS):
            so_far.update(ids[end - BLOCK_ROWS + 1 : end + 1].tobytes())
            yield so_far.digest()
