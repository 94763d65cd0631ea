"""A float32 linear layer on the kernel in matmul.c."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qwen25_omni_neuron.backends.cpu.compiler import build_library
from qwen25_omni_neuron.backends.cpu.host import prefers_own_matmul
from qwen25_omni_neuron.backends.cpu.pages import on_huge_pages
from qwen25_omni_neuron.layers.linear import Activation, Linear, activate

PANEL = 16
SMALLEST_WEIGHT = 1 << 17  # below this many values, the call costs more than the product
ROWS_FOR_LEVEL = (96, 384)  # the rows from which one and two levels of Strassen's rule save time
MOST_STRASSEN_INPUTS = 2048  # beyond it the sums outgrow the cache


@cache
def _kernel() -> Any:
    library = build_library(Path(__file__).with_name("matmul.c"), "The cpu back end", "-O3")
    if library is None:
        return None
    library.linear.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_long] * 6
    return library.linear


class PanelLinear(nn.Module):
    """A `Linear` whose weight is packed in panels. A row's result has the same bits in any batch up to five.

    With `uniform_rows`, long inputs of [..., frames, inputs] use Strassen's rule. It mixes up to four
    neighbouring frames, so nothing passes along the earlier dimensions, which may hold other requests.
    """

    @staticmethod
    def suits(plain: Linear) -> bool:
        """Whether the kernel can run this layer, and is the fastest way to on this CPU."""
        weight = plain.weight
        return (
            weight.dtype == torch.float32
            and weight.numel() >= SMALLEST_WEIGHT
            and all(size % PANEL == 0 for size in weight.shape)
            and prefers_own_matmul()
            and _kernel() is not None
        )

    def __init__(self, plain: Linear, uniform_rows: bool = False) -> None:
        super().__init__()
        self.outputs, self.inputs = plain.weight.shape
        self.panels = on_huge_pages(plain.weight.data.unflatten(0, (-1, PANEL)).transpose(1, 2))
        self.bias = None if plain.bias is None else plain.bias.data.contiguous()
        self.fuses_gelu = plain.activation == "gelu_tanh"
        self.activation: Activation = "none" if self.fuses_gelu else plain.activation
        divides = all(size % (PANEL << len(ROWS_FOR_LEVEL)) == 0 for size in plain.weight.shape)
        strassen = uniform_rows and divides and self.inputs <= MOST_STRASSEN_INPUTS
        self.rows_for_level = ROWS_FOR_LEVEL if strassen else ()

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.inputs:  # the kernel would read past its end
            raise ValueError(f"expected rows of {self.inputs} values, not {x.shape[-1]}")
        x, rows = x.float().contiguous(), x.numel() // self.inputs
        y = x.new_empty((*x.shape[:-1], self.outputs))
        levels = sum(rows >= least for least in self.rows_for_level)
        while levels and x.shape[-2] % (1 << levels):
            levels -= 1
        bias = None if self.bias is None else self.bias.data_ptr()
        tensors = (x.data_ptr(), self.panels.data_ptr(), bias, y.data_ptr())
        sizes = (rows, self.inputs, self.outputs)
        if rows and not _kernel()(*tensors, *sizes, self.fuses_gelu, levels, torch.get_num_threads()):
            raise MemoryError
        return activate(y, self.activation)
