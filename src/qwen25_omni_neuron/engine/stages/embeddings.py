"""The first stage: the encoders, whose output fills the prompt's placeholders."""

import torch
from torch import Tensor

from qwen25_omni_neuron.components.steps import Steps
from qwen25_omni_neuron.engine.media_cache import MediaCache, content_key
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.types import Prompt, Span


def encoder_of(span: Span) -> str:
    return "audio" if span.modality == "audio" else "vision"


class EmbeddingStage:
    def __init__(self, model: Model, prompt: Prompt, cache: MediaCache) -> None:
        self.embeddings: Tensor | None = None
        self._prompt, self._cache, self._thinker = prompt, cache, model.runner("thinker")
        self._media = [(span, content_key(span), model.runner(encoder_of(span))) for span in prompt.spans]
        # What a slot remembers of each row. Media get negative numbers, which no token has.
        identities = prompt.token_ids.clone()
        for span, key, _ in self._media:
            identities[span.rows] = -1 - int.from_bytes(key[:7]) - torch.arange(len(span.rows))
        self.keys = torch.cat([identities[None], prompt.positions])

    def run(self, cached_rows: int) -> Steps[None]:
        embeddings = self._thinker.embed(self._prompt.token_ids)
        for span, key, encoder in self._media:
            if span.rows[-1] < cached_rows:
                continue
            encoded = self._cache.get(key)
            if encoded is None:
                encoded = yield from encoder.encode(span.media)
                # A NaN would stay in the slot's cache, and a mask does not hide it from the next request.
                if not encoded.isfinite().all():
                    raise InputError(
                        f"One {span.modality} item encodes to NaN or infinity. Check its values.",
                        code="invalid_media",
                    )
                self._cache.put(key, encoded)
            embeddings[span.rows] = encoded.to(embeddings.dtype)
        self.embeddings = embeddings
