"""The Talker's graph: a code and a Thinker state for each row in; the last logits and drawn codes out."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen25_omni_neuron.checkpoint.config import TalkerConfig
from qwen25_omni_neuron.components.talker import sampling
from qwen25_omni_neuron.layers.collectives import Collectives
from qwen25_omni_neuron.layers.decoder import Decoder
from qwen25_omni_neuron.layers.kv_cache import CacheAccess, CacheSize
from qwen25_omni_neuron.layers.linear import Linear, weight

VERSION = 6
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
        table: Tensor,
        places: Tensor,
        last_rows: Tensor,
        cache_range: Tensor,
        penalties: Tensor | None = None,
        draws: Tensor | None = None,
        temperatures: Tensor | None = None,
        code_range: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Runs all the tokens at once or, given the last four inputs, one after another with sampling.

        Then a token that has `NO_CODE` takes the code drawn before it, and the drawn codes are returned too.
        """
        access, states = CacheAccess.causal(table, places, cache_range), self.state_projection(states)
        if penalties is None or draws is None or temperatures is None or code_range is None:
            logits, _ = self.decode(states + self._embed(codes), cos, sin, access, last_rows)
            return (logits,)
        drawn: list[Tensor] = []
        for step, step_access in enumerate(access.steps()):
            at = slice(step, step + 1)
            code = codes[:, at]
            if drawn:
                code = torch.where(code == NO_CODE, drawn[-1], code)
                penalties = sampling.penalise(penalties, code_range == drawn[-1])
            hidden = states[:, at] + self._embed(code)
            logits, _ = self.decode(hidden, cos[:, at], sin[:, at], step_access, last_rows)
            drawn.append(sampling.sample(logits.float(), penalties, draws[:, at], temperatures, code_range))
        return logits, torch.cat(drawn, 1)

    def _embed(self, codes: Tensor) -> Tensor:
        rows = F.embedding(codes.clamp(min=0), self.code_table)
        return torch.where((codes != NO_CODE)[..., None], rows, torch.zeros_like(rows))
