"""Measures elapsed time, peak memory, and this CPU's matmul rate and memory bandwidth."""

import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from qwen25_omni_neuron.backends.cpu.host import has_bfloat16
from qwen25_omni_neuron.backends.cpu.pages import on_huge_pages
from qwen25_omni_neuron.backends.cpu.primitives import tuned
from qwen25_omni_neuron.layers.linear import Linear

MATMUL_SHAPES = ((384, 1024, 2048), (1536, 1024, 2048), (2048, 2048, 2048))  # rows, inputs, outputs
STREAMED_BYTES = 1 << 30  # more than any cache holds
REPEATS = 8

Result = TypeVar("Result")


def timed(work: Callable[[], Result]) -> tuple[Result, float]:
    """Runs `work`, and returns its result and the seconds that it took."""
    started = _now()
    result = work()
    return result, _now() - started


def peak_memory() -> int:
    """The most bytes that this process has held, plus the same for each of its ranks."""
    process = psutil.Process()
    return sum(map(_peak_of, [process, *process.children(recursive=True)]))


def matmul_rate(dtype: torch.dtype) -> float:
    """The best FLOP/s over several shapes and libraries. Emulated bfloat16 is held to float32's rate."""
    dtype = dtype if has_bfloat16() else torch.float32
    rates = []
    for rows, inputs, outputs in MATMUL_SHAPES:
        routes = _products(torch.randn(rows, inputs, dtype=dtype), torch.randn(outputs, inputs, dtype=dtype))
        rates.append(2 * rows * inputs * outputs / _best_seconds(routes))
    return max(rates)


def bandwidth_probe() -> Callable[[], float]:
    """Returns a function that measures the bytes a second at which memory can be read now.

    The function takes the best of a sum, PyTorch's matrix-vector product and the back end's. The matrix is
    on huge pages, because small pages understate the bandwidth.
    """
    layer, row = Linear(0, 0, bias=False), torch.ones(1, 2048)
    matrix = layer.weight.data = on_huge_pages(row.expand(STREAMED_BYTES // row.nbytes, -1))
    routes: list[Callable[[], object]] = [matrix.sum, partial(layer, row), partial(tuned(layer), row)]
    return lambda: matrix.nbytes / _best_seconds(routes, repeats=1)


def _now() -> float:
    if torch.cuda.is_initialized():  # a call to a GPU returns before its work is done
        torch.cuda.synchronize()
    return time.perf_counter()


def _products(x: Tensor, weight: Tensor) -> list[Callable[[], object]]:
    routes: list[Callable[[], object]] = [partial(F.linear, x, weight)]
    if torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
        routes.append(partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], ""))
    return routes


def _best_seconds(routes: list[Callable[[], object]], repeats: int = REPEATS) -> float:
    return min(timed(route)[1] for route in routes for _ in range(repeats))


def _peak_of(process: psutil.Process) -> int:
    try:
        peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    except OSError:
        peak = None
    return int(peak[1]) * 1024 if peak else process.memory_info().rss  # only Linux keeps the peak
