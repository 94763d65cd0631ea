"""Faster forms of the primitives. Each gives the result of the one that it replaces."""

import threading
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qwen25_omni_neuron.backends.cpu.host import has_bfloat16, prefers_onednn
from qwen25_omni_neuron.backends.cpu.matmul import PanelLinear
from qwen25_omni_neuron.backends.cpu.pages import lazy_zeros_like
from qwen25_omni_neuron.backends.pytorch.in_place import (
    InPlaceCachedAttention,
    InPlaceFirstHeadRotary,
    InPlaceRowStore,
)
from qwen25_omni_neuron.layers.attention import MASKED, Attention
from qwen25_omni_neuron.layers.kv_cache import BLOCK_ROWS, SPARE, CacheAccess, CachedAttention, blocks_for
from qwen25_omni_neuron.layers.linear import Linear, activate
from qwen25_omni_neuron.layers.rotary import FirstHeadRotary
from qwen25_omni_neuron.layers.row_store import RowStore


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
        return UnpaddedCachedAttention(module)
    if isinstance(module, RowStore):
        return LazyRowStore(module)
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


class LazyRowStore(InPlaceRowStore):
    """A `RowStore` of which a row costs memory only once it is written."""

    def __init__(self, plain: RowStore) -> None:
        super().__init__(plain)
        del self.rows  # a buffer, which loading would fill
        self.rows = lazy_zeros_like(plain.rows)


class _Request(NamedTuple):
    """One row of a call, once its tokens are written."""

    tokens: int  # the new tokens, without padding
    rows: int  # in the cache
    blocks: Tensor | int  # its block numbers, or its first row if they are consecutive and need no copy


class UnpaddedCachedAttention(InPlaceCachedAttention):
    """Reads only what is filled of the cache, and skips padding and idle rows."""

    def __init__(self, plain: CachedAttention) -> None:
        super().__init__(plain)
        # Not buffers, which loading would fill. So a page costs memory only once a token reaches it.
        del self.keys, self.values
        # Heads come first here, so that a head's rows go on from one block into the next.
        self.paged = [lazy_zeros_like(cache.transpose(0, 1))[None] for cache in (plain.keys, plain.values)]
        self.flat = [cache.flatten(2, 3) for cache in self.paged]
        self.by_row = [cache[0].transpose(0, 1) for cache in self.flat]

    def forward(self, query: Tensor, key: Tensor, value: Tensor, access: CacheAccess) -> Tensor:
        access = access.alone or access
        if (plan := access.shared.get(UnpaddedCachedAttention)) is None:
            plan = access.shared[UnpaddedCachedAttention] = _plan(access)
        written, requests = plan
        for cache, new in zip(self.by_row, (key, value), strict=True):
            cache.index_copy_(0, written, new.flatten(0, 1))
        batch, tokens, _, head_dim = query.shape
        if tokens == 1:
            # A lone token's queries go as one sequence for each KV head, which reads the cache once.
            by_row = query.view(batch, 1, key.shape[2], -1, head_dim).unbind()
            return torch.cat(list(map(self._step, by_row, requests))).reshape(batch, 1, -1)
        return torch.cat(list(map(self._chunk, query.transpose(1, 2).split(1), requests))).flatten(2)

    def _step(self, query: Tensor, request: _Request) -> Tensor:
        if not request.tokens:
            return torch.zeros_like(query)
        return F.scaled_dot_product_attention(query, *self._filled(request))

    def _chunk(self, query: Tensor, request: _Request) -> Tensor:
        mixed = torch.zeros_like(query)
        if count := request.tokens:
            visible = torch.ones(count, request.rows, dtype=torch.bool).tril_(request.rows - count)
            mixed[:, :, :count] = _fused_attention(query[:, :, :count], *self._filled(request), visible)
        return mixed.transpose(1, 2)

    def _filled(self, request: _Request) -> tuple[Tensor, Tensor]:
        """A request's keys and values, as [1, heads, rows, head size]."""
        return self._rows(0, request), self._rows(1, request)

    def _rows(self, index: int, request: _Request) -> Tensor:
        if isinstance(request.blocks, int):
            return self.flat[index].narrow(2, request.blocks, request.rows)
        room = _scratch(threading.get_ident(), index, self.paged[index].dtype)
        gathered = torch.index_select(self.paged[index], 2, request.blocks, out=room.resize_(0))
        return gathered.flatten(2, 3).narrow(2, 0, request.rows)


@lru_cache(8)
def _scratch(_thread: int, _index: int, dtype: torch.dtype) -> Tensor:
    """Memory that every layer gathers into. New memory would be paged in at each step."""
    return torch.empty(0, dtype=dtype)


def _plan(access: CacheAccess) -> tuple[Tensor, list[_Request]]:
    """The cache's rows that a call writes, and what each of its requests reads."""
    requests, lists = [], (access.table.tolist(), access.indexes.tolist(), access.blocks.tolist())
    for table, indexes, written in zip(*lists, strict=True):
        tokens = len(written) - written.count(SPARE)
        rows = indexes[0] + tokens
        held, first = table[: blocks_for(rows)], table[0] * BLOCK_ROWS
        in_line = held == list(range(table[0], table[0] + len(held)))
        requests.append(_Request(tokens, rows, first if in_line else torch.tensor(held)))
    return access.offsets.add(access.blocks, alpha=BLOCK_ROWS).flatten(), requests


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
    dtype = query.dtype
    if dtype == torch.bfloat16 and query.shape[2] > 16 and not has_bfloat16():
        query, key, value = query.float(), key.float(), value.float()
    mask = torch.where(visible, 0.0, MASKED).to(query.dtype)
    grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=grouped).to(dtype)
