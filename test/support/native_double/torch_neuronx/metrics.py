"""The SDK's counters. `import torch_neuronx` alone does not promise this module."""

from torch_neuronx.cache import counters


def get_counter_value(name):
    """None for a counter that has never counted."""
    return counters.get(name)
