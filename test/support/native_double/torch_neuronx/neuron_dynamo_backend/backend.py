"""Takes a graph from Dynamo through AOTAutograd, as the SDK does, and refuses what must not be in it."""

import fcntl
import os
from dataclasses import dataclass

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._inductor.output_code import OutputCode
from torch_neuronx import cache, runtime
from torch_neuronx.bench import SITE, ordered, record, refusal
from torch_neuronx.device import on_host
from torch_neuronx.distributed import COLLECTIVES
from torch_neuronx.neuron_dynamo_backend.executor import Executor, Neff

aten = torch.ops.aten
OPTIONS = {
    "dynamic",
    "fallback_execution",
    "model_name",
    "use_tensorizer_backend",
    "weight_layout_optimization",
}
PER_ELEMENT = {aten.gather, aten.index_copy, aten.scatter, aten.scatter_add}
DIVISIONS = {aten.div, aten.floor_divide, aten.fmod, aten.remainder}


@dataclass
class NeuronOutputCode(OutputCode):
    """A lowered graph, which PyTorch's cache of traces can store. It meets the compiler at its first call."""

    text: list
    inputs: str
    neff: Neff

    def __post_init__(self):
        self._executor, self._boxed_call = None, True

    def __call__(self, inputs):
        self._executor = self._executor or Executor(*cache.submit(self.text, self.inputs, self.neff))
        return self._executor(*inputs)

    def prepare_for_serialization(self):
        self._executor = None

    def post_compile(self, *_):
        """There is nothing to restore."""


def neuron_backend(graph, example_inputs, *, options=None, mode="default"):
    runtime.require_device()
    if ordered("warmed_up"):
        raise refusal("a compile after warm-up")
    _check_options(options or {})
    _check_capture(InstructionTranslator.current_tx(), example_inputs)
    inputs = " ".join(f"{str(tensor.dtype)[6:]}{list(tensor.shape)}" for tensor in example_inputs)

    def lower(module, _):
        record("lowering", inputs=inputs)
        locations = [node.meta.get("stack_trace") for node in module.graph.nodes]
        text = [module.code, locations, runtime.world_size if "c10d" in module.code else None]
        return NeuronOutputCode(text, inputs, _lower(module, example_inputs))

    compiler = SerializableAOTDispatchCompiler(NeuronOutputCode, lower)
    with (SITE / "tracing.lock").open("a") as lock:  # so that the other ranks find this one's trace
        fcntl.flock(lock, fcntl.LOCK_EX)
        return aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True)(graph, example_inputs)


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


def _lower(module, example_inputs):
    nodes = list(module.graph.nodes)
    inputs = module.graph.find_nodes(op="placeholder")
    if len(inputs) != len(example_inputs):  # AOTAutograd has merged them
        raise refusal("a written input overlaps another")
    for node in nodes:
        _check_node(node)
    written = {node.args[0] for node in nodes if node.target is aten.copy_.default}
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
    operator = getattr(node.target, "overloadpacket", None)
    if operator is aten.gelu and dtype == torch.bfloat16:
        raise refusal("bfloat16 GELU, which is computed wholly in bfloat16")
    if operator in PER_ELEMENT or (operator is aten.index_put and None in node.args[1]):
        raise refusal(f"{operator}, which moves each element by itself")
    if operator in DIVISIONS and not dtype.is_floating_point and not _is_power_of_two(node.args[1]):
        raise refusal("integer division, which goes through a float32 reciprocal")
    if operator is aten.rsqrt and node.args[0].args[0].target is aten.mean.dim:
        raise refusal("an RMSNorm that is spelled out, and so misses the hardware's")
    if operator is aten.copy_ and len(node.args[1].users) > 1:
        raise refusal("the graph reads what it has written, which may give the old values")


def _is_power_of_two(divisor):
    return isinstance(divisor, int) and divisor.bit_count() == 1
