"""The forms of the primitives that write in place, which a traced graph may not."""

from torch import Tensor, nn

from qwen25_omni_neuron.layers.kv_cache import CacheAccess, CachedAttention
from qwen25_omni_neuron.layers.rotary import rotate
from qwen25_omni_neuron.layers.row_store import RowStore


class InPlaceCachedAttention(CachedAttention):
    """A `CachedAttention` that writes into its own buffers."""

    def __init__(self, plain: CachedAttention) -> None:
        with plain.keys.device:
            super().__init__(plain.keys.shape[1], plain.keys.shape[-1], plain.size)
        self.to(plain.keys.dtype)

    def _write(self, key: Tensor, value: Tensor, access: CacheAccess) -> None:
        places = self._places(access)
        self.keys.index_put_(places, key)
        self.values.index_put_(places, value)


class InPlaceRowStore(RowStore):
    """A `RowStore` that writes into its own buffer."""

    def __init__(self, plain: RowStore) -> None:
        with plain.rows.device:
            super().__init__(*plain.rows.shape, dtype=plain.rows.dtype)

    def write(self, indexes: Tensor, values: Tensor) -> None:
        self.rows.index_put_((indexes.long(),), values)


class InPlaceFirstHeadRotary(nn.Module):
    """`FirstHeadRotary` without a copy of the other heads."""

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x[..., :1, :] = rotate(x[..., :1, :], cos, sin)
        return x


def in_place(module: nn.Module, uniform_rows: bool = False) -> nn.Module:
    """Returns the in-place form of a primitive that holds state, and any other as it is."""
    if isinstance(module, CachedAttention):
        return InPlaceCachedAttention(module)
    return InPlaceRowStore(module) if isinstance(module, RowStore) else module
