"""The double's `torch_neuronx`. As with AWS's, importing it sets defaults and registers the device."""

# ruff: noqa: E402


def _autoload():
    """What `import torch` calls. It comes first, because torch may ask for it while this module loads."""


import os
from importlib import metadata

import neuronxcc
import torch._dynamo  # noqa: F401
from torch_neuronx import device, distributed, neuron
from torch_neuronx.neuron import current_device, device_count, synchronize
from torch_neuronx.runtime import is_neuron_runtime_initialized

__all__ = [
    "current_device",
    "device_count",
    "get_fallback_ops",
    "is_neuron_runtime_initialized",
    "synchronize",
]
__version__ = metadata.version("torch-neuronx")

os.environ.setdefault("NEURONXCC_VERSION", neuronxcc.__version__)
os.environ.setdefault("NEURON_LOGICAL_NC_CONFIG", "2")
os.environ.setdefault("TORCH_NEURONX_DISABLE_FALLBACK_EXECUTION", "1")

device.register(neuron)
distributed.register()


def get_fallback_ops():
    """None ever: what the SDK would run on the CPU, the double refuses."""
    return []
