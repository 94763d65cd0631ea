"""The Talker's graph: a code and a Thinker state for each row in; the last logits out."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen25_omni_neuron.checkpoint.config import TalkerConfig
from qwen25_omni_neuron.layers.collectives import Collectives
from qwen25_omni_neuron.layers.decoder import Decoder
from qwen25_omni_neuron.layers.kv_cache import CacheAccess, CacheSize
from qwen25_omni_neuron.layers.linear import Linear, weight

VERSION = 2
NO_CODE = -1  # the prompt's rows have a state alone


class Talker(Decoder):
    """A decoder whose input is a code's embedding plus a projected Thinker state."""

    def __init__(
        self, config: TalkerConfig, dtype: torch.dtype, cache: CacheSize, collectives: Collectives
    ) -> None:
        super().__init__(config, dtype, cache, collectives)
        self.code_table = weight(config.vocab_size, config.hidden_size)
        self.state_projection = Linear(config.embedding_size, config.hidden_size, bias=True)
        self.to(dtype)

    def forward(
        self,
        codes: Tensor,
        states: Tensor,
        cos: Tensor,
        sin: Tensor,
        slots: Tensor,
        indexes: Tensor,
        last_rows: Tensor,
        cache_range: Tensor,
    ) -> tuple[Tensor]:
        code_rows = F.embedding(codes.clamp(min=0), self.code_table)
        code_rows = torch.where((codes != NO_CODE)[..., None], code_rows, torch.zeros_like(code_rows))
        hidden = self.state_projection(states) + code_rows
        logits, _ = self.decode(hidden, cos, sin, CacheAccess.causal(slots, indexes, cache_range), last_rows)
        return (logits,)
