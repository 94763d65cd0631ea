"""Compares each component of a compiled folder with transformers. docs/verify.md gives the method."""

from qwen25_omni_neuron.diagnostics.verify.comparison import verify_model

__all__ = ["verify_model"]
