"""The engine behind coroutines. The server's routes and the batch runner both go through it."""

from qwen25_omni_neuron.serving.service.core import Service

__all__ = ["Service"]
