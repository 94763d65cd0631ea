"""The primitives on PyTorch's fused GPU kernels. Each gives the result of the one that it replaces."""

import torch.nn.functional as F
from torch import Tensor, nn

from qwen25_omni_neuron.backends.pytorch.in_place import (
    InPlaceCachedAttention,
    InPlaceFirstHeadRotary,
    in_place,
)
from qwen25_omni_neuron.layers.attention import Attention
from qwen25_omni_neuron.layers.kv_cache import BLOCK_ROWS, SPARE, CacheAccess, CachedAttention
from qwen25_omni_neuron.layers.norm import RMSNorm
from qwen25_omni_neuron.layers.rotary import FirstHeadRotary


def fused(module: nn.Module, uniform_rows: bool = False) -> nn.Module:
    """Returns the fused form of a loaded primitive, or else the form that `neuron-native` runs."""
    if isinstance(module, CachedAttention):
        return FusedCachedAttention(module)
    if isinstance(module, Attention):
        return FusedAttention()
    if isinstance(module, RMSNorm):
        return FusedRMSNorm(module)
    if isinstance(module, FirstHeadRotary):
        return InPlaceFirstHeadRotary()
    return in_place(module)


class FusedRMSNorm(nn.Module):
    """`RMSNorm` in one kernel."""

    def __init__(self, plain: RMSNorm) -> None:
        super().__init__()
        self.weight, self.eps = plain.weight, plain.eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


class FusedAttention(Attention):
    """`Attention` in one kernel, which never holds all the scores."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, visible)


class FusedCachedAttention(InPlaceCachedAttention):
    """Writes the new keys and values, and then attends over the cache in one kernel."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, access: CacheAccess) -> Tensor:
        access = access.alone or access
        self._write(key, value, access)
        if (read := access.shared.get(FusedCachedAttention)) is None:
            read = access.shared[FusedCachedAttention] = self._plan(access, query.shape[2] // key.shape[2])
        blocks, offsets, visible = read
        (batch, tokens, heads, head_dim), kv_heads = query.shape, key.shape[2]
        keys, values = (cache[blocks, :, offsets].transpose(1, 2) for cache in (self.keys, self.values))
        # The queries of one KV head go as one long sequence, since the kernels that take a mask cannot group.
        grouped = query.transpose(1, 2).reshape(batch, kv_heads, -1, head_dim)
        mixed = F.scaled_dot_product_attention(grouped, keys, values, visible)
        return mixed.reshape(batch, heads, tokens, head_dim).transpose(1, 2).flatten(2)

    def _plan(self, access: CacheAccess, group: int) -> tuple[Tensor, Tensor, Tensor]:
        """The blocks and offsets to read, as [batch, length], and the mask for `group` heads' queries."""
        indexes = access.indexes.masked_fill(access.blocks == SPARE, 0)  # padding sees row 0
        visible = access.cache_range <= indexes[..., None]
        # A row that nobody sees is not read, because a mask would not stop an earlier request's NaN.
        rows = access.cache_range.long() * visible.any(1)
        mask = visible if indexes.shape[1] == 1 else visible.repeat(1, group, 1)
        return access.table.gather(1, rows // BLOCK_ROWS), rows % BLOCK_ROWS, mask[:, None]
