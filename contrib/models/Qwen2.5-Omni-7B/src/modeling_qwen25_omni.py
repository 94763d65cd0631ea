"""Qwen2.5-Omni-7B on one Trainium chip. The model's code is in the package qwen25-omni-neuron."""

import os
from pathlib import Path
from typing import Any

from qwen25_omni_neuron import Omni, compile_model
from qwen25_omni_neuron.backends.catalog import for_installed_sdk

CHECKPOINT = "Qwen/Qwen2.5-Omni-7B"
ONE_CHIP = {"backend": for_installed_sdk("neuron"), "tensor_parallel_size": 4, "dtype": "bfloat16"}


def build(
    compiled: str | os.PathLike[str], checkpoint: str | os.PathLike[str] = CHECKPOINT, **settings: Any
) -> Path:
    """Compiles what the folder `compiled` lacks. `settings` are those of `compile_model`."""
    return compile_model(checkpoint, compiled, **(ONE_CHIP | settings))


load = Omni.load
