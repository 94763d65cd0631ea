"""Loads every component of a TP=1 `cpu` build, and compares the peak memory with the weights kept.

python perf_test/loading_memory.py COMPILED
"""

import resource
import sys

import psutil

from qwen25_omni_neuron.compilation.recipes import graph_spec
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.progress import Progress

model = Model(sys.argv[1], Progress(False))
before, kept = psutil.Process().memory_info().rss, 0
for name in model.settings.components:
    model.runner(name)
    kept += sum(
        weight.nbytes for weight in graph_spec(name, model.config, model.settings).build().parameters()
    )
    if name == "thinker":
        kept += model.runner(name).embeddings.nbytes
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    print(f"through {name}: weights {kept / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB, ratio {peak / kept:.2f}")
print(f"Python and its libraries held {before / 1e9:.2f} GB before that.")
model.close()
