"""As much of PyTorch as `doctor`'s child process uses. A test copies it to `torch.py`, beside `gpu.json`."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

_GPU = SimpleNamespace(**json.loads(Path(__file__).with_name("gpu.json").read_text()))
_HIDDEN = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
_START_ERROR = _GPU.start_error or (_HIDDEN and "No CUDA GPUs are available")

__version__ = "2.9.1" if _GPU.cuda else "2.9.1+cpu"
version = SimpleNamespace(cuda=_GPU.cuda)
cuda = SimpleNamespace(
    is_available=lambda: bool(_GPU.cuda) and not _START_ERROR,
    mem_get_info=lambda: (_GPU.free_gb * 10**9, _GPU.total_gb * 10**9),
    get_device_name=lambda: "NVIDIA H100",
    get_device_capability=lambda: tuple(_GPU.capability),
)


def ones(*_, device):
    if not _GPU.cuda:
        raise AssertionError("Torch not compiled with CUDA enabled")
    if error := _START_ERROR or _GPU.kernel_error:
        raise RuntimeError(error)
    return SimpleNamespace(item=lambda: 1.0)
