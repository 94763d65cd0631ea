"""The clock, the memory in use, and the two limits of this CPU."""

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

MATMUL_SHAPES = ((384, 1024, 2048), (1536, 1024, 2048), (2048, 2048, 2048))  # rows, inputs, outputs
STREAMED_BYTES = 1 << 30  # more than any cache holds
REPEATS = 8

Result = TypeVar("Result")


def timed(work: Callable[[], Result]) -> tuple[Result, float]:
    """Runs `work`, and returns its result and the seconds that it took."""
    started = time.perf_counter()
    result = work()
    return result, time.perf_counter() - started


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


def memory_bandwidth() -> float:
    """The best bytes a second at which a sum or a matrix-vector product reads one large matrix."""
    matrix = torch.ones(STREAMED_BYTES // (4 * 2048), 2048)
    return matrix.nbytes / _best_seconds([matrix.sum, *_products(torch.ones(1, 2048), matrix)])


def _products(x: Tensor, weight: Tensor) -> list[Callable[[], object]]:
    routes: list[Callable[[], object]] = [partial(F.linear, x, weight)]
    if torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
        routes.append(partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], ""))
    return routes


def _best_seconds(routes: list[Callable[[], object]]) -> float:
    return min(timed(route)[1] for route in routes for _ in range(REPEATS))


def _peak_of(process: psutil.Process) -> int:
    try:
        peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    except OSError:
        peak = None
    return int(peak[1]) * 1024 if peak else process.memory_info().rss  # only Linux keeps the peak
