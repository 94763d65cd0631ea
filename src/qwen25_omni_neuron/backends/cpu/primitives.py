"""Faster forms of the three primitives. Each gives the result of the one that it replaces."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qwen25_omni_neuron.backends.cpu.host import has_bfloat16, prefers_onednn
from qwen25_omni_neuron.backends.cpu.matmul import PanelLinear
from qwen25_omni_neuron.layers.attention import MASKED, Attention
from qwen25_omni_neuron.layers.kv_cache import CacheAccess, CachedAttention
from qwen25_omni_neuron.layers.linear import ACTIVATIONS, Linear


def tuned(module: nn.Module) -> nn.Module:
    """The replacement for a primitive whose weights are loaded, or `module` itself."""
    if isinstance(module, Linear):
        if PanelLinear.suits(module):
            return PanelLinear(module)
        if prefers_onednn(module.weight.dtype):
            return PackedLinear(module)
        if module.weight.dtype == torch.bfloat16 and not has_bfloat16():
            return WideningLinear(module)
    if isinstance(module, CachedAttention):
        return InPlaceCachedAttention(module)
    if isinstance(module, Attention):
        return FusedAttention()
    return module


class PackedLinear(nn.Module):
    """oneDNN, with the weight in its own layout and the activation fused."""

    def __init__(self, plain: Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(plain.weight.data, None)
        self.bias = None if plain.bias is None else plain.bias.data
        post_ops: dict[str, tuple[str, list[float], str]] = {
            "none": ("none", [], ""),
            "gelu": ("gelu", [], "none"),
            "gelu_tanh": ("gelu", [], "tanh"),
        }
        self.post_op = post_ops[plain.activation]

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(
            x.to(self.packed.dtype), self.packed, self.bias, *self.post_op
        )


class WideningLinear(nn.Module):
    """Stores bfloat16 and multiplies in float32, a strip at a time, on a CPU that lacks bfloat16."""

    STRIP_VALUES = 1 << 22
    FEW_ROWS = 4  # up to here, reading the weight costs more than emulating the arithmetic

    def __init__(self, plain: Linear) -> None:
        super().__init__()
        self.plain = plain

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.plain.weight, self.plain.bias
        if x.numel() <= self.FEW_ROWS * x.shape[-1]:
            return self.plain(x)
        wide = x.to(weight.dtype).float()
        strips = weight.split(max(1, self.STRIP_VALUES // weight.shape[1]))
        product = torch.cat([F.linear(wide, strip.float()) for strip in strips], -1)
        return ACTIVATIONS[self.plain.activation](
            (product if bias is None else product + bias).to(weight.dtype)
        )


class FusedAttention(Attention):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
        return _fused_attention(query, key, value, visible)


class InPlaceCachedAttention(nn.Module):
    """Writes the cache in place, reads only what is filled, and skips padding and idle rows."""

    def __init__(self, plain: CachedAttention) -> None:
        super().__init__()
        self.spare = plain.size.capacity
        kv_heads, _, head_dim = plain.keys.shape
        # Left uninitialised, so that a page costs memory only once a token reaches it.
        shape = (plain.size.slots, kv_heads, plain.size.capacity, head_dim)
        self.keys = torch.empty(shape, dtype=plain.keys.dtype)
        self.values = torch.empty(shape, dtype=plain.keys.dtype)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, access: CacheAccess) -> Tensor:
        mixed = torch.zeros_like(query)
        for row, (slot, indexes) in enumerate(
            zip(access.slots.tolist(), access.indexes.tolist(), strict=True)
        ):
            count = len(indexes) - indexes.count(self.spare)
            if count == 0:
                continue
            start, end = indexes[0], indexes[0] + count  # the host fills a slot in order
            keys, values = self.keys[slot, None, :, :end], self.values[slot, None, :, :end]
            keys[0, :, start:] = key[row, :count].transpose(0, 1)
            values[0, :, start:] = value[row, :count].transpose(0, 1)
            if count == 1:
                grouped = query[row, 0].view(1, key.shape[2], -1, query.shape[-1])
                mixed[row, 0] = _fused_attention(grouped, keys, values, None).flatten(0, 2)
            else:
                queries = query[row, None, :count].transpose(1, 2)
                visible = access.visible[row, :count, :end]
                mixed[row, :count] = _fused_attention(queries, keys, values, visible)[0].transpose(0, 1)
        return mixed.flatten(2)


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
    dtype = query.dtype
    if dtype == torch.bfloat16 and query.shape[2] > 16 and not has_bfloat16():
        query, key, value = query.float(), key.float(), value.float()
    mask = None if visible is None else torch.where(visible, 0.0, MASKED).to(query.dtype)
    grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=grouped).to(dtype)
