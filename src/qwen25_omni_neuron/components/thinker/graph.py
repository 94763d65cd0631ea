"""The Thinker's graph: embeddings in; the last logits and all hidden states out."""

from torch import Tensor

from qwen25_omni_neuron.layers.decoder import Decoder
from qwen25_omni_neuron.layers.kv_cache import CacheAccess

VERSION = 4


class Thinker(Decoder):
    """A decoder that takes embeddings, so that the host can put media in place of tokens."""

    def forward(
        self,
        embeddings: Tensor,
        cos: Tensor,
        sin: Tensor,
        table: Tensor,
        places: Tensor,
        last_rows: Tensor,
        cache_range: Tensor,
    ) -> tuple[Tensor, Tensor]:
        return self.decode(embeddings, cos, sin, CacheAccess.causal(table, places, cache_range), last_rows)
