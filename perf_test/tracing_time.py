"""Times what `neuron-native` spends on tracing, for one of four ranks with the default buckets.

PYTHONPATH=test python perf_test/tracing_time.py 7b TRACES [COMPONENT ...]

It needs torch 2.13 or later and torch-mlir, and no weights. The first run keeps its traces in the folder
TRACES, as `compile` does, and the second finds them, as a load does. It counts CPU seconds in the dry run,
Dynamo, AOTAutograd and torch-mlir's lowering to StableHLO. AWS's own passes, and reading the weights and the
compiled programs, come on top.
"""

import argparse
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._inductor.output_code import OutputCode
from torch.fx import GraphModule
from torch_mlir.extras.fx_decomp_util import get_decomposition_table

from qwen25_omni_neuron.backends.neuron_native.capture import captured
from qwen25_omni_neuron.compilation.recipes import graph_spec
from qwen25_omni_neuron.components.settings import make_settings
from support import capturing
from support.hlo_sizes import REAL_SIZES, real_config

lowerings = []


@dataclass
class Lowered(OutputCode):
    """What the SDK stores of a program: its StableHLO, and the shapes of its outputs."""

    stablehlo: str
    outputs: list[tuple[torch.Size, torch.dtype]]

    def __post_init__(self) -> None:
        self._boxed_call = True

    def __call__(self, _: object) -> list[torch.Tensor]:
        return [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in self.outputs]

    def prepare_for_serialization(self) -> None:
        """It holds nothing that cannot be stored."""

    def post_compile(self, *_: object) -> None:
        """There is nothing to restore."""


def lower(graph: GraphModule, _: object) -> Lowered:
    outputs = [(each.shape, each.dtype) for each in capturing.shapes_only(graph)()]
    capturing.drop_collectives(graph)
    lowerings.append(len(graph.graph.nodes))
    return Lowered(str(capturing.stablehlo(graph)), outputs)


def backend(graph: GraphModule, examples: Any, options: object) -> Any:
    return aot_autograd(
        fw_compiler=SerializableAOTDispatchCompiler(Lowered, lower),
        keep_inference_input_mutations=True,
        decompositions=get_decomposition_table(),
    )(graph, examples)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("size", choices=REAL_SIZES)
parser.add_argument("traces", type=Path)
parser.add_argument("components", nargs="*")
arguments = parser.parse_intermixed_args()

os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(arguments.traces.resolve())
torch._functorch.config.bundled_autograd_cache = True
config = real_config(arguments.size)
settings = make_settings(config, backend="neuron-native", components=arguments.components or None)
with capturing.first_of_ranks(settings.tensor_parallel_size):
    for name in settings.components:
        spec, start = graph_spec(name, config, settings), time.process_time()
        forward = captured(capturing.without_weights(spec), spec, backend)
        for bucket in spec.buckets:
            forward(*capturing.meta_inputs(spec, bucket))
        print(f"{name}: {time.process_time() - start:.1f} s, {len(lowerings)} programs lowered", flush=True)
        lowerings.clear()
