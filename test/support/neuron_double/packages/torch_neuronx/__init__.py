"""The double of the tracer and the runtime. The runtime's settings are those of the moment of import."""

import os
from importlib.metadata import version

from torch_neuronx import bench

__version__ = version("torch-neuronx")

ENVIRONMENT = {name: value for name, value in os.environ.items() if name.startswith("NEURON_")}
bench.note("import", environment=ENVIRONMENT)
