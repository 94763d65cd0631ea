"""Times the tracing that every `neuron-native` load repeats, for one of four ranks with the default buckets.

PYTHONPATH=test python perf_test/tracing_time.py 7b [--whole] [COMPONENT ...]

It needs torch 2.13 or later and torch-mlir, and no weights. It counts CPU seconds in Dynamo, AOTAutograd and
torch-mlir's lowering to StableHLO. AWS's own passes, and reading the weights and the compiled graphs, come
on top. `--whole` compiles each bucket as one graph, for comparison.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace

from torch.fx import GraphModule

from qwen25_omni_neuron.backends.neuron_native.capture import captured
from qwen25_omni_neuron.compilation.recipes import graph_spec
from qwen25_omni_neuron.components.settings import make_settings
from support import capturing
from support.hlo_sizes import REAL_SIZES, real_config


def lowering(graph: GraphModule) -> Callable[..., object]:
    execute = capturing.shapes_only(graph)
    capturing.drop_collectives(graph)
    capturing.stablehlo(graph)
    return execute


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("size", choices=REAL_SIZES)
parser.add_argument("components", nargs="*")
parser.add_argument("--whole", action="store_true")
arguments = parser.parse_intermixed_args()

config = real_config(arguments.size)
settings = make_settings(config, backend="neuron-native", components=arguments.components or None)
total = 0.0
with capturing.first_of_ranks(settings.tensor_parallel_size):
    for name in settings.components:
        spec, tracer = graph_spec(name, config, settings), capturing.Tracer(lowering)
        spec = replace(spec, region_layers={}) if arguments.whole else spec
        forward = captured(capturing.without_weights(spec), spec, tracer)
        for bucket in spec.buckets:
            start = time.process_time()
            forward(*capturing.meta_inputs(spec, bucket))
            total += (seconds := time.process_time() - start)
            counts = f"{len(tracer.graphs)} new programs, {len(tracer.launches)} launches a call"
            print(f"{name} {bucket}: {seconds:.1f} s, {counts}", flush=True)
            tracer.graphs.clear()
            tracer.launches.clear()
        print(f"through {name}: {total:.0f} s", flush=True)
