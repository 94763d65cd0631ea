"""Times a compiled folder, alone or against transformers. docs/performance.md has our figures."""

from qwen25_omni_neuron.diagnostics.bench.plan import Plan
from qwen25_omni_neuron.diagnostics.bench.sections import bench_model

__all__ = ["Plan", "bench_model"]
