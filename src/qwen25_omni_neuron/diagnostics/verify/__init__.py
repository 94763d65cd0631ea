"""Compares each component of a compiled folder with transformers. docs/verify.md gives the method."""

from qwen25_omni_neuron.diagnostics.verify.comparison import verify_model
from qwen25_omni_neuron.diagnostics.verify.listening import listen
from qwen25_omni_neuron.diagnostics.verify.speech.checking import check_speech

__all__ = ["check_speech", "listen", "verify_model"]
