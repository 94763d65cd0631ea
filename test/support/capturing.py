"""A stand-in for the front half of AWS's `torch.compile` back end, from PyTorch and PyPI's torch-mlir."""

from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch_mlir.compiler_utils import OutputType, run_pipeline_with_repro_report
from torch_mlir.extras.fx_decomp_util import get_decomposition_table
from torch_mlir.fx import stateless_fx_import

from qwen25_omni_neuron.backends.neuron_native.capture import functional_collectives
from qwen25_omni_neuron.backends.neuron_native.primitives import for_neuron

aten, c10d = torch.ops.aten, torch.ops._c10d_functional
PIPELINES = ("torchdynamo-export-to-torch-backend-pipeline", "torch-backend-to-stablehlo-backend-pipeline")


@contextmanager
def first_of_ranks(size):
    """Makes this process rank 0 of a group that has no other process."""
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def swapped(module, swap=for_neuron):
    for path, child in list(module.named_modules())[1:]:
        module.set_submodule(path, swap(child))
    return module


def without_weights(spec, swap=for_neuron):
    """Rank 0's module on the `meta` device."""
    collectives = functional_collectives(spec.tensor_parallel_size, dist.group.WORLD.group_name)
    return swapped(spec.build(collectives), swap)


def meta_inputs(spec, bucket):
    return [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in spec.buckets[bucket]]


def shapes_only(graph):
    """Gives a graph's outputs without computing them."""
    outputs = [node.meta["val"] for node in graph.graph.output_node().args[0]]
    return lambda *_: [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in outputs
    ]


@dataclass
class Tracer:
    """A back end that takes each graph through AOTAutograd as AWS's does, and keeps what it saw."""

    executor: object = shapes_only  # makes a function of a graph
    graphs: list = field(default_factory=list)
    launches: list = field(default_factory=list)  # each is a graph and its inputs

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __call__(self, graph, examples, options):
        return aot_autograd(
            fw_compiler=self._compile,
            keep_inference_input_mutations=True,
            decompositions=get_decomposition_table(),
        )(graph, examples)

    def _compile(self, graph, examples):
        self.graphs.append(graph)
        execute = self.executor(graph)

        def launch(inputs):
            self.launches.append((graph, list(inputs)))
            return execute(*inputs)

        launch._boxed_call = True
        return launch


def calls(graph, operator):
    return graph.graph.find_nodes(op="call_function", target=operator)


def written_inputs(graph):
    """The places of the inputs that a graph writes to."""
    inputs = graph.graph.find_nodes(op="placeholder")
    return [inputs.index(write.args[0]) for write in calls(graph, aten.copy_.default)]


def drop_collectives(graph):
    """Puts local operations of the same shapes in their place, as PyPI's torch-mlir cannot lower them."""
    for node in [*calls(graph, c10d.all_reduce.default), *calls(graph, c10d.wait_tensor.default)]:
        node.replace_all_uses_with(node.args[0])
        graph.graph.erase_node(node)
    for node in calls(graph, c10d.all_gather_into_tensor.default):
        part, size, _ = node.args
        node.target, node.args = aten.cat.default, ([part] * size,)


def stablehlo(graph):
    """Lowers a graph, which it changes: as in AWS's back end, each written input becomes a leading output."""
    writes, output = calls(graph, aten.copy_.default), graph.graph.output_node()
    output.args = ((*(write.args[1] for write in writes), *output.args[0]),)
    for write in writes:
        graph.graph.erase_node(write)
    module = stateless_fx_import(graph, output_type=OutputType.RAW)
    for pipeline in PIPELINES:
        run_pipeline_with_repro_report(module, f"builtin.module({pipeline})", pipeline)
    return module
