"""How a rank talks to the others. The back end supplies it, so no layer knows where it runs."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from qwen25_omni_neuron.checkpoint.sharding import Shard


def _alone(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Collectives:
    """The two operations that join the ranks' results. The defaults are for a single rank."""

    size: int = 1
    all_reduce: Callable[[Tensor], Tensor] = _alone  # sums over ranks; may overwrite its input
    all_gather: Callable[[Tensor], Tensor] = _alone  # joins the last dimension in rank order

    @property
    def shard(self) -> Shard:
        """Rank 0's shard, whose widths are those of every rank. A graph never learns which rank it is."""
        return Shard(0, self.size)
