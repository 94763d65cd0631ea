"""Faster forms of the primitives. Each gives the result of the one that it replaces."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qwen25_omni_neuron.backends.cpu.host import has_bfloat16, prefers_onednn
from qwen25_omni_neuron.backends.cpu.matmul import PanelLinear
from qwen25_omni_neuron.layers.attention import MASKED, Attention
from qwen25_omni_neuron.layers.kv_cache import CacheAccess, CachedAttention
from qwen25_omni_neuron.layers.linear import Linear, activate
from qwen25_omni_neuron.layers.rotary import FirstHeadRotary, rotate


def tuned(module: nn.Module, uniform_rows: bool = False) -> nn.Module:
    """Returns the faster form of a loaded primitive, or `module` itself. `uniform_rows` is the spec's."""
    if isinstance(module, Linear):
        if PanelLinear.suits(module):
            return PanelLinear(module, uniform_rows)
        if prefers_onednn(module.weight.dtype):
            return PackedLinear(module)
        if module.weight.dtype == torch.bfloat16 and not has_bfloat16():
            return WideningLinear(module)
    if isinstance(module, CachedAttention):
        return InPlaceCachedAttention(module)
    if isinstance(module, Attention):
        return FusedAttention()
    if isinstance(module, FirstHeadRotary):
        return InPlaceFirstHeadRotary()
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
        return activate((product if bias is None else product + bias).to(weight.dtype), self.plain.activation)


class FusedAttention(Attention):
    """`Attention` on PyTorch's fused kernel."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
        return _fused_attention(query, key, value, visible)


class InPlaceFirstHeadRotary(nn.Module):
    """`FirstHeadRotary` without a copy of the other heads."""

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x[..., :1, :] = rotate(x[..., :1, :], cos, sin)
        return x


class InPlaceCachedAttention(nn.Module):
    """Writes the cache in place, reads only what is filled, and skips padding and idle rows."""

    def __init__(self, plain: CachedAttention) -> None:
        super().__init__()
        self.spare = plain.size.capacity
        kv_heads, _, head_dim = plain.keys.shape
        # Left uninitialised, so that a page costs memory only once a token reaches it.
        shape = (plain.size.slots, 1, kv_heads, plain.size.capacity, head_dim)
        self.keys = torch.empty(shape, dtype=plain.keys.dtype).unbind()
        self.values = torch.empty(shape, dtype=plain.keys.dtype).unbind()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, access: CacheAccess) -> Tensor:
        batch, tokens, _, head_dim = query.shape
        # A lone token's queries go as one sequence for each KV head, which reads the cache once.
        queries = query.view(batch, key.shape[2], -1, head_dim) if tokens == 1 else query.transpose(1, 2)
        by_row = [x.unsqueeze(1).unbind() for x in (queries, key.transpose(1, 2), value.transpose(1, 2))]
        places = access.slots.tolist(), access.indexes.tolist()
        if tokens == 1:
            return torch.cat(list(map(self._step, *by_row, *places))).reshape(batch, 1, -1)
        return torch.cat(list(map(self._chunk, *by_row, *places))).flatten(2)

    def _step(self, query: Tensor, key: Tensor, value: Tensor, slot: int, indexes: list[int]) -> Tensor:
        if indexes[-1] == self.spare:  # in a call of several steps, the others are of earlier steps
            return torch.zeros_like(query)
        return F.scaled_dot_product_attention(query, *self._extended(slot, indexes[-1], key, value))

    def _chunk(self, query: Tensor, key: Tensor, value: Tensor, slot: int, indexes: list[int]) -> Tensor:
        mixed = torch.zeros_like(query)
        if count := len(indexes) - indexes.count(self.spare):
            keys, values = self._extended(slot, indexes[0], key[:, :, :count], value[:, :, :count])
            visible = torch.ones(count, keys.shape[2], dtype=torch.bool).tril_(indexes[0])
            mixed[:, :, :count] = _fused_attention(query[:, :, :count], keys, values, visible)
        return mixed.transpose(1, 2)

    def _extended(self, slot: int, start: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """All of a slot's keys and values, with these written at `start`. The host fills it in order."""
        keys, values, count = self.keys[slot], self.values[slot], key.shape[2]
        keys.narrow(2, start, count).copy_(key)
        values.narrow(2, start, count).copy_(value)
        return keys.narrow(2, 0, start + count), values.narrow(2, 0, start + count)


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
    dtype = query.dtype
    if dtype == torch.bfloat16 and query.shape[2] > 16 and not has_bfloat16():
        query, key, value = query.float(), key.float(), value.float()
    mask = torch.where(visible, 0.0, MASKED).to(query.dtype)
    grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=grouped).to(dtype)
