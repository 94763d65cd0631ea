"""Takes a graph from Dynamo through AOTAutograd, as the SDK does, and refuses what must not be in it."""

import os

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch_neuronx import cache, runtime
from torch_neuronx.bench import ordered, refusal
from torch_neuronx.device import on_host
from torch_neuronx.distributed import COLLECTIVES
from torch_neuronx.neuron_dynamo_backend.executor import Executor, Neff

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
    locations = [node.meta.get("stack_trace") for node in graph.graph.nodes]
    text = [graph.code, locations, runtime.world_size if "c10d" in graph.code else None]
    inputs = " ".join(f"{str(tensor.dtype)[6:]}{list(tensor.shape)}" for tensor in example_inputs)
    return Executor(*cache.submit(text, inputs, lambda: _lower(graph, example_inputs)))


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


def _lower(graph, example_inputs):
    lowered = []

    def keep(module, _):
        lowered.append(module)
        return make_boxed_func(module)

    aot_autograd(fw_compiler=keep, keep_inference_input_mutations=True)(graph, example_inputs)
    (module,) = lowered
    nodes = list(module.graph.nodes)
    for node in nodes:
        _check_node(node)
    inputs = module.graph.find_nodes(op="placeholder")
    if len(inputs) != len(example_inputs):  # AOTAutograd has merged them
        raise refusal("a written input overlaps another")
    written = {node.args[0] for node in nodes if node.target is torch.ops.aten.copy_.default}
    constants = {node.target: getattr(module, node.target) for node in nodes if node.op == "get_attr"}
    return Neff(
        source=module.code,
        constants={name: tensor if tensor.is_cpu else on_host(tensor) for name, tensor in constants.items()},
        written=[index for index, node in enumerate(inputs) if node in written],
        outputs=[(node.meta["val"].shape, node.meta["val"].dtype) for node in nodes[-1].args[0]],
        groups=sorted({node.args[-1] for node in nodes if _is_collective(node) and len(node.args) > 1}),
    )


def _is_collective(node):
    return "c10d" in getattr(node.target, "namespace", "")


def _check_node(node):
    if _is_collective(node) and str(node.target) not in COLLECTIVES:
        raise refusal(f"{node.target} does not compile")
    dtype = getattr(node.meta.get("val"), "dtype", None)
    if dtype == torch.float64:
        raise refusal("float64, which runs as float32")
    if node.target is torch.ops.aten.gelu.default and dtype == torch.bfloat16:
        raise refusal("bfloat16 GELU, which is computed wholly in bfloat16")
