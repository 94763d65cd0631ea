"""Checkpoints in Qwen2.5-Omni's layout that need no Qwen download."""

from qwen25_omni_neuron.standin.write import write_standin

__all__ = ["write_standin"]
