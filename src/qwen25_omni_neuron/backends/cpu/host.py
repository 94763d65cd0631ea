"""What this machine's CPU is good at."""

import platform
from functools import cache
from pathlib import Path

import psutil
import torch


@cache
def _cpu_info() -> dict[str, str]:
    try:
        first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return {}
    return {
        key.strip(): value.strip() for key, _, value in (row.partition(":") for row in first_core.split("\n"))
    }


def _flags() -> list[str]:
    return (_cpu_info().get("flags") or _cpu_info().get("Features", "")).split()


def cpu_name() -> str:
    """The processor's model name, for reports."""
    return _cpu_info().get("model name") or platform.processor() or platform.machine()


def has_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions. Emulating them is far slower than float32."""
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(_flags())


def has_amx() -> bool:
    """Whether the CPU has matrix units for bfloat16, and PyTorch has oneDNN, which drives them."""
    return "amx_bf16" in _flags() and torch.backends.mkldnn.is_available()


def prefers_onednn(dtype: torch.dtype) -> bool:
    """Whether oneDNN beats MKL, PyTorch's default, which takes a slow path on AMD's CPUs.

    It is a fixed rule and not a measurement, so that one machine always rounds the same way.
    """
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return has_bfloat16()
    return _cpu_info().get("vendor_id") == "AuthenticAMD"


def prefers_own_matmul() -> bool:
    """Whether matmul.c beats the libraries here. It does with AVX2, and not with wider vectors."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def memory_bytes() -> int:
    """The machine's memory, or its container's limit where that is less."""
    total = psutil.virtual_memory().total
    try:
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # no such file, or "max"
        return total
