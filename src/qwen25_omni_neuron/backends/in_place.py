"""The KV cache of `cpu` and `neuron-native`, which is written in place."""

from torch import Tensor, nn

from qwen25_omni_neuron.layers.kv_cache import CacheAccess, CachedAttention


class InPlaceCachedAttention(CachedAttention):
    """Writes each step's keys and values at once, so that all the steps of a call do the same work.

    A compiled step must be a graph of its own, because the next one reads what it writes.
    """

    def __init__(self, plain: CachedAttention) -> None:
        with plain.keys.device:
            super().__init__(len(plain.keys), plain.keys.shape[-1], plain.size)
        self.to(plain.keys.dtype)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, access: CacheAccess) -> Tensor:
        return super().forward(query, key, value, access.alone or access)

    def _write(self, key: Tensor, value: Tensor, access: CacheAccess) -> None:
        rows = access.indexes.add(access.slots.unsqueeze(1), alpha=self.size.stride).flatten()
        for cache, new in ((self.keys, key), (self.values, value)):
            cache.index_copy_(1, rows, new.flatten(0, 1).transpose(0, 1))


def in_place(module: nn.Module, uniform_rows: bool = False) -> nn.Module:
    """Returns the in-place form of a `CachedAttention`, and any other primitive as it is."""
    return InPlaceCachedAttention(module) if isinstance(module, CachedAttention) else module
