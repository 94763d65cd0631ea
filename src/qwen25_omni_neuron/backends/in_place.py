"""The KV cache of the back ends that run PyTorch modules, which is written in place."""

from torch import Tensor, nn

from qwen25_omni_neuron.layers.kv_cache import CacheAccess, CachedAttention


class InPlaceCachedAttention(CachedAttention):
    """Writes each step's keys and values at once, so that all steps of a call do the same work."""

    def __init__(self, plain: CachedAttention) -> None:
        with plain.keys.device:
            super().__init__(len(plain.keys), plain.keys.shape[-1], plain.size)
        self.to(plain.keys.dtype)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, access: CacheAccess) -> Tensor:
        return super().forward(query, key, value, access.alone or access)

    def _written(self, cache: Tensor, new: Tensor, access: CacheAccess) -> Tensor:
        return cache.scatter_(1, *self._placed(new, access))


def in_place(module: nn.Module, uniform_rows: bool = False) -> nn.Module:
    """Returns the in-place form of a `CachedAttention`, and any other primitive as it is."""
    return InPlaceCachedAttention(module) if isinstance(module, CachedAttention) else module
