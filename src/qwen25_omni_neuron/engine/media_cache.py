"""Encoded media, kept by content so that a follow-up does not run the encoders again."""

import hashlib
from collections import OrderedDict

from torch import Tensor

from qwen25_omni_neuron.inputs.types import Encoded, Pictures, Sound

MAX_BYTES = 512 << 20


def content_key(media: Pictures | Sound | Encoded) -> bytes:
    """A digest of exactly what the encoder is given, so that no name, path or sound track can confuse two."""
    if isinstance(media, Pictures):
        values, kind = media.patches, repr(media.grid)
    else:
        values, kind = (media.features, "sound") if isinstance(media, Sound) else (media.values, "encoded")
    digest = hashlib.sha256(repr((kind, tuple(values.shape))).encode())
    digest.update(values.contiguous().numpy().data)
    return digest.digest()


class MediaCache:
    """Evicts the least recently used. Only the scheduler's thread touches it."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes, self._bytes = max_bytes, 0
        self._entries: OrderedDict[bytes, Tensor] = OrderedDict()

    def get(self, key: bytes) -> Tensor | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: bytes, encoded: Tensor) -> None:
        if key in self._entries or encoded.nbytes > self._max_bytes:
            return
        self._entries[key] = encoded
        self._bytes += encoded.nbytes
        while self._bytes > self._max_bytes:
            self._bytes -= self._entries.popitem(last=False)[1].nbytes
