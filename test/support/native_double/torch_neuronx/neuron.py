"""`torch.neuron`."""

import torch
from torch_neuronx import runtime


def is_available():
    return True


def is_initialized():
    return runtime.is_neuron_runtime_initialized()


def device_count():
    """In the SDK this starts the runtime, with every visible core."""
    runtime.require_device()
    return 1


def current_device():
    return 0


def synchronize(device=None):
    runtime.require_device()
    runtime.drain()


def manual_seed_all(seed):
    """Nothing on the device is random."""


def get_rng_state(device=None):
    return torch.empty(0, dtype=torch.uint8)


def set_rng_state(state, device=None):
    """Nothing on the device is random."""


def _is_in_bad_fork():
    return False
