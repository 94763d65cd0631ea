"""The first stage: the encoders, whose output fills the prompt's placeholders."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from qwen25_omni_neuron.components.calls import Steps
from qwen25_omni_neuron.engine.cache.scope import Scope
from qwen25_omni_neuron.engine.channels import Channel
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.embeddings.file import refused
from qwen25_omni_neuron.inputs.types import Encoded, Modality, Pictures, Prompt, Sound, encoder_of

# A live conversation brings the same objects to every turn, and hashing them all again would delay it.
_DIGESTS = WeakKeyDictionary[Pictures | Sound | Encoded, bytes]()


class Encoding:
    """One encoder input, on its way to becoming rows of the prompt."""

    def __init__(
        self, model: Model, modality: Modality, media: Pictures | Sound | Encoded, scope: Scope | None
    ) -> None:
        self.key = _DIGESTS.get(media) or _DIGESTS.setdefault(media, _digest(media))
        self._model, self._modality, self._media = model, modality, media
        self._cached_as = (scope.owner, self.key) if scope else None  # a hit would show in the time taken
        encoder = encoder_of(modality)
        if isinstance(media, Encoded) and media.fingerprint != model.weights.fingerprint(encoder):
            raise refused(media.name, f"was made by another model's {encoder} encoder, or with another LoRA")

    def run(self) -> Steps[Tensor]:
        """Returns the rows: as they were given, from the media cache, or from the encoder."""
        if isinstance(self._media, Encoded):
            return self._media.values
        encoded = self._model.media_cache.get(self._cached_as) if self._cached_as else None
        if encoded is None:
            encoded = yield from self._model.runner(encoder_of(self._modality)).encode(self._media)
            if not encoded.isfinite().all():
                message = f"One {self._modality} item encodes to NaN or infinity. Check its values."
                raise InputError(message, code="invalid_media")
            if self._cached_as:
                with suppress(ValueError):  # it is larger than the whole cache
                    self._model.media_cache[self._cached_as] = encoded
        return encoded


def row_ids_of(prompt: Prompt, encodings: Sequence[Encoding]) -> Tensor:
    """What the cache remembers of each row of a prompt. Media get negative numbers, which no token has."""
    identities = prompt.token_ids.clone()
    for span, encoding in zip(prompt.spans, encodings, strict=True):
        identities[span.rows] = -1 - int.from_bytes(encoding.key[:7]) - torch.arange(len(span.rows))
    return torch.cat([identities[None], prompt.positions])


def embed_prompt(
    request: Request, model: Model, prompt: Prompt, encodings: Sequence[Encoding], embeddings: Channel[Tensor]
) -> Steps[None]:
    """Writes, as one item, the embeddings of the prompt's rows that the cache lacks."""
    cached = request.cached_rows
    rows = model.runner("thinker").embed(prompt.token_ids[cached:])
    for span, encoding in zip(prompt.spans, encodings, strict=True):
        if (held := int((span.rows < cached).sum())) < len(span.rows):
            rows[span.rows[held:] - cached] = (yield from encoding.run())[held:].to(rows.dtype)
    embeddings.items.append(rows)
    embeddings.closed = True


def encode_all(encodings: Mapping[str, Encoding], tensors: dict[str, Tensor]) -> Steps[None]:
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
