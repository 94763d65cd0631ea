"""The double of the tracer and the runtime. The runtime's settings are those of the moment of import."""

import os
import subprocess
from importlib.metadata import version

from torch_neuronx import bench

__version__ = version("torch-neuronx")

subprocess.run(["libneuronpjrt-path"], check=True)  # a script of the environment, looked for on PATH

ENVIRONMENT = {name: value for name, value in os.environ.items() if name.startswith("NEURON_")}
bench.note("import", environment=ENVIRONMENT)
