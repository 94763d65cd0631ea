"""A program that prints, as JSON, what PyTorch sees of the GPU. `doctor` runs it in a child process."""

import json
from typing import Any

import torch


def describe() -> dict[str, Any]:
    """Returns PyTorch's versions, and either the first GPU's properties or the error from using it."""
    build = {"version": torch.__version__, "cuda": torch.version.cuda, "available": torch.cuda.is_available()}
    try:
        torch.ones(1, device="cuda").item()  # a GPU can be available, and this build have no kernels for it
        free, total = torch.cuda.mem_get_info()
    except (AssertionError, RuntimeError) as error:  # a build without CUDA raises AssertionError
        return build | {"error": str(error).strip().partition("\n")[0]}
    name, capability = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
    return build | {"name": name, "capability": capability, "free": free, "total": total}


if __name__ == "__main__":
    print(json.dumps(describe()))
