"""The Thinker's graph: embeddings in; the last logits and all hidden states out."""

import torch
from torch import Tensor

from qwen25_omni_neuron.components.thinker.scores import reduce_logits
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
        next_groups: Tensor | None = None,
        group_range: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Given the last two inputs, it returns every row's reduced logits in place of the hidden states."""
        access = CacheAccess.causal(table, places, cache_range)
        if next_groups is None or group_range is None:
            return self.decode(embeddings, cos, sin, access, last_rows)
        every_row = torch.arange(len(next_groups), dtype=torch.int32, device=next_groups.device)
        logits, _ = self.decode(embeddings, cos, sin, access, every_row)
        return logits.index_select(0, last_rows), *reduce_logits(logits.float(), next_groups, group_range)
