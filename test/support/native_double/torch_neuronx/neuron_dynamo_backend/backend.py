"""Takes a graph from Dynamo through AOTAutograd, as the SDK does, and refuses what must not be in it."""

import os

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch_neuronx import cache, runtime
from torch_neuronx.bench import ordered, refusal
from torch_neuronx.distributed import COLLECTIVES, members
from torch_neuronx.neuron_dynamo_backend.executor import Executor

OPTIONS = {
    "dynamic",
    "fallback_execution",
    "model_name",
    "use_tensorizer_backend",
    "weight_layout_optimization",
}


def neuron_backend(graph, example_inputs, *, options=None, mode="default"):
    runtime.require_device()
    if ordered("warmed_up"):
        raise refusal("a compile after warm-up")
    _check_options(options or {})
    _check_capture(InstructionTranslator.current_tx(), example_inputs)
    return aot_autograd(fw_compiler=_compile, keep_inference_input_mutations=True)(graph, example_inputs)


def _check_options(options):
    if unknown := sorted(set(options) - OPTIONS):
        raise refusal(f"unknown options: {unknown}")
    if options.get("fallback_execution", os.environ.get("TORCH_NEURONX_DISABLE_FALLBACK_EXECUTION") != "1"):
        raise refusal("fallback to the CPU is enabled")
    if options.get("weight_layout_optimization"):
        raise refusal("weight_layout_optimization keeps a copy of the weights for each graph")


def _check_capture(frame, inputs):
    if not frame.one_graph:
        raise refusal("graph breaks are allowed: fullgraph is off")
    if not all(isinstance(value, torch.Tensor) for value in inputs):
        raise refusal("dynamic shapes")
    for variable in frame.output.side_effects._get_modified_vars():
        if isinstance(variable.mutation_type, AttributeMutationExisting | ValueMutationExisting):
            raise refusal(f"the graph reassigns state instead of writing in place: {variable.source.name}")


def _compile(graph, inputs):
    nodes = list(graph.graph.nodes)
    for node in nodes:
        _check_node(node)
    groups = sorted({node.args[-1] for node in nodes if node.target in COLLECTIVES and len(node.args) > 1})
    locations = [node.meta.get("stack_trace") for node in nodes]
    signature = " ".join(f"{str(tensor.dtype)[6:]}{list(tensor.shape)}" for tensor in inputs)
    key = cache.submit([graph.code, locations, [members(group) for group in groups]], signature)
    return Executor(graph, key, groups)


def _check_node(node):
    if "c10d" in getattr(node.target, "namespace", "") and node.target not in COLLECTIVES:
        raise refusal(f"{node.target} does not compile")
    dtype = getattr(node.meta.get("val"), "dtype", None)
    if dtype == torch.float64:
        raise refusal("float64, which runs as float32")
    if node.target is torch.ops.aten.gelu.default and dtype == torch.bfloat16:
        raise refusal("bfloat16 GELU, which is computed wholly in bfloat16")
