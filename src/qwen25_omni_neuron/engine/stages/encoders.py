"""The first stage: the encoders, whose output fills the prompt's placeholders."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from qwen25_omni_neuron.components.calls import Work
from qwen25_omni_neuron.engine.cache.scope import Scope
from qwen25_omni_neuron.engine.channels import Channel
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.embeddings.file import refused
from qwen25_omni_neuron.inputs.types import Encoded, Modality, Pictures, Prompt, Sound, encoder_of

# A live conversation brings the same objects to every turn, and hashing them all again would delay it.
_DIGESTS = WeakKeyDictionary[Pictures | Sound | Encoded, list[bytes]]()


class Encoding:
    """One encoder input, on its way to becoming rows of the prompt.

    The audio encoder's chunks never see each other, so each is a piece with a digest of its own. A clip
    that has grown then reuses the chunks that have not changed. Any other input is one piece.
    """

    def __init__(
        self, model: Model, modality: Modality, media: Pictures | Sound | Encoded, scope: Scope | None
    ) -> None:
        self._model, self._modality, self._media, self._scope = model, modality, media, scope
        self._pieces, self._piece_rows = [media], sys.maxsize
        if isinstance(media, Sound):
            frames = model.config.audio.chunk_frames
            self._pieces, self._piece_rows = list(map(Sound, media.features.split(frames))), frames // 4
        self._digests = _DIGESTS.get(media) or _DIGESTS.setdefault(media, list(map(_digest, self._pieces)))
        encoder = encoder_of(modality)
        if isinstance(media, Encoded) and media.fingerprint != model.weights.fingerprint(encoder):
            raise refused(media.name, f"was made by another model's {encoder} encoder, or with another LoRA")

    def identities(self, rows: int) -> Tensor:
        """A number for each of its rows. They are negative, as no token is."""
        starts = torch.tensor([int.from_bytes(digest[:7]) for digest in self._digests])
        return -1 - starts[torch.arange(rows) // self._piece_rows] - torch.arange(rows) % self._piece_rows

    def run(self, start: int = 0) -> Work[Tensor]:
        """Returns the rows from `start` on: as they were given, from the media cache, or from the encoder."""
        if isinstance(self._media, Encoded):
            return self._media.values[start:]
        first, skipped = divmod(start, self._piece_rows)
        # Entries are kept per owner, because a hit on another user's media would show in the time taken.
        keys = [(self._scope.owner if self._scope else b"", digest) for digest in self._digests]
        cache = self._model.media_cache if self._scope else {}
        rows: dict[int, Any] = {index: cache.get(keys[index]) for index in range(first, len(keys))}
        if missing := [index for index, found in rows.items() if found is None]:
            encoded = yield from self._encode([self._pieces[index] for index in missing])
            for at, index in enumerate(missing):
                rows[index] = encoded[at * self._piece_rows :][: self._piece_rows].clone()
                with suppress(ValueError):  # it is larger than the whole cache
                    cache[keys[index]] = rows[index]
        return torch.cat(list(rows.values()))[skipped:]

    def _encode(self, pieces: list[Any]) -> Work[Tensor]:
        media = Sound(torch.cat([each.features for each in pieces])) if len(pieces) > 1 else pieces[0]
        encoded = yield from self._model.runner(encoder_of(self._modality)).encode(media)
        if not encoded.isfinite().all():
            message = f"One {self._modality} item encodes to NaN or infinity. Check its values."
            raise InputError(message, code="invalid_media")
        return encoded


def row_ids_of(prompt: Prompt, encodings: Sequence[Encoding]) -> Tensor:
    """What the cache remembers of each row of a prompt: its token or piece of media, and its positions."""
    identities = prompt.token_ids.clone()
    for span, encoding in zip(prompt.spans, encodings, strict=True):
        identities[span.rows] = encoding.identities(len(span.rows))
    return torch.cat([identities[None], prompt.positions])


def embed_prompt(
    request: Request, model: Model, prompt: Prompt, encodings: Sequence[Encoding], embeddings: Channel[Tensor]
) -> Work[None]:
    """Writes, as one item, the embeddings of the prompt's rows that the cache lacks."""
    cached = request.cached_rows
    rows = model.runner("thinker").embed(prompt.token_ids[cached:])
    for span, encoding in zip(prompt.spans, encodings, strict=True):
        if (held := int((span.rows < cached).sum())) < len(span.rows):
            rows[span.rows[held:] - cached] = (yield from encoding.run(held)).to(rows.dtype)
    embeddings.items.append(rows)
    embeddings.closed = True


def encode_all(encodings: Mapping[str, Encoding], tensors: dict[str, Tensor]) -> Work[None]:
    """Fills `tensors` with a copy of each encoder's output, so that nobody can change the cache."""
    for encoder, encoding in encodings.items():
        tensors[encoder] = (yield from encoding.run()).to(torch.float32, copy=True)


def _digest(media: Pictures | Sound | Encoded) -> bytes:
    """A digest of exactly what the encoder is given, so that no name, path or sound track can confuse two."""
    if isinstance(media, Pictures):
        values, kind = media.patches, repr(media.grid)
    else:
        values, kind = (media.features, "sound") if isinstance(media, Sound) else (media.values, "encoded")
    digest = hashlib.sha256(repr((kind, tuple(values.shape))).encode())
    digest.update(values.contiguous().numpy().data)
    return digest.digest()
