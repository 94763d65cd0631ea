"""Compares each component of a compiled folder with transformers. docs/verify.md gives the method."""

from qwen25_omni_neuron.diagnostics.verify.comparison import verify_model
from qwen25_omni_neuron.diagnostics.verify.listening import listen

__all__ = ["listen", "verify_model"]
