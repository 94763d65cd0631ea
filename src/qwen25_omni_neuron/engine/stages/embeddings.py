"""The first stage: the encoders, whose output fills the prompt's placeholders."""

import torch
from torch import Tensor

from qwen25_omni_neuron.components.calls import Steps
from qwen25_omni_neuron.engine.fingerprints import Fingerprints
from qwen25_omni_neuron.engine.media_cache import MediaCache, content_key
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.types import Encoded, Modality, Pictures, Prompt, Sound, encoder_of


class Encoders:
    """What all requests share to turn media into rows."""

    def __init__(self, model: Model) -> None:
        self.model, self.cache, self.fingerprints = model, MediaCache(), Fingerprints(model)


class Encoding:
    """The rows of one encoder input. Made in the caller's thread, which loads or checks the encoder."""

    def __init__(self, encoders: Encoders, modality: Modality, media: Pictures | Sound | Encoded) -> None:
        self.key = content_key(media)
        self._modality, self._media, self._cache = modality, media, encoders.cache
        if isinstance(media, Encoded):
            encoders.fingerprints.check(media, encoder_of(modality))
        else:
            self._encoder = encoders.model.runner(encoder_of(modality))

    def run(self) -> Steps[Tensor]:
        if isinstance(self._media, Encoded):
            return self._media.values
        encoded = self._cache.get(self.key)
        if encoded is None:
            encoded = yield from self._encoder.encode(self._media)
            # A NaN would stay in the slot's cache, and a mask does not hide it from the next request.
            if not encoded.isfinite().all():
                raise InputError(
                    f"One {self._modality} item encodes to NaN or infinity. Check its values.",
                    code="invalid_media",
                )
            self._cache.put(self.key, encoded)
        return encoded


def encoders_needed(prompt: Prompt) -> list[str]:
    return [encoder_of(span.modality) for span in prompt.spans if not isinstance(span.media, Encoded)]


class EmbeddingStage:
    def __init__(self, encoders: Encoders, prompt: Prompt) -> None:
        self.embeddings: Tensor | None = None
        self._media = [(span.rows, Encoding(encoders, span.modality, span.media)) for span in prompt.spans]
        self._prompt, self._thinker = prompt, encoders.model.runner("thinker")
        # What a slot remembers of each row. Media get negative numbers, which no token has.
        identities = prompt.token_ids.clone()
        for rows, encoding in self._media:
            identities[rows] = -1 - int.from_bytes(encoding.key[:7]) - torch.arange(len(rows))
        self.keys = torch.cat([identities[None], prompt.positions])

    def run(self, cached_rows: int) -> Steps[None]:
        embeddings = self._thinker.embed(self._prompt.token_ids)
        for rows, encoding in self._media:
            if rows[-1] >= cached_rows:
                embeddings[rows] = (yield from encoding.run()).to(embeddings.dtype)
        self.embeddings = embeddings
