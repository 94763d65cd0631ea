"""The `cuda` back end: one NVIDIA GPU, with a CUDA graph for each bucket."""
