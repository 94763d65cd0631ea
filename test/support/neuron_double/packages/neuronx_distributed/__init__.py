"""The double of NxD's v2 tracing API."""

from neuronx_distributed.builder import ModelBuilder
from neuronx_distributed.context import NxDParallelState
from neuronx_distributed.model import NxDModel

__all__ = ["ModelBuilder", "NxDModel", "NxDParallelState"]
