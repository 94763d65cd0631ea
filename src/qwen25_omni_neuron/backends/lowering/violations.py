"""What in a lowered graph breaks the graph contract, or is known to fail on Neuron."""

import inspect
from collections.abc import Iterator

import torch
from torch import nn

from qwen25_omni_neuron.backends.lowering.hlo import VIEWS, results
from qwen25_omni_neuron.backends.lowering.lowered import NEURON_GELU, LoweredGraph
from qwen25_omni_neuron.backends.protocol import GraphSpec

FLOATS = ("f32", "bf16", "f16")
BOUNDARY_DTYPES = (torch.int32, torch.float32, torch.bfloat16, torch.float16)
REFUSED_DTYPES = {
    "f64": "compare and mask with tensors from full_like, not with Python floats",
    "c64": "use real tensors",
    "c128": "use real tensors",
}
REFUSED_OPERATIONS = {
    "sort": "do sort and topk on the host",
    "reduce-window": "do cumsum on the host",
    "custom-call": "use plain operations",
    "erf": "look F.gelu up when it is called, so that the SDK can replace it",
    "while": "unroll the loop",
    "conditional": "use a mask",
    "rng": "draw on the host",
    "rng-bit-generator": "draw on the host",
}


def violations(spec: GraphSpec, graph: LoweredGraph) -> list[str]:
    """Returns a sentence for each kind of fault in a graph, and none for a sound one."""
    module = spec.build()
    found = [
        *_in_operations(graph),
        *_in_state_updates(graph),
        *_in_interface(spec, module, graph),
        *_in_tensors(module, graph),
    ]
    return list(dict.fromkeys(found))


def _in_operations(graph: LoweredGraph) -> Iterator[str]:
    if graph.splits_by_list:
        yield "It has a split with a list of sizes, which Neuron's tracer gets wrong: use tensor_split."
    for each in graph.instructions.values():
        if each.opcode == "custom-call" and f'"{NEURON_GELU}"' in each.rest:
            if each.results[0].dtype != "f32":
                yield f"It has a GELU in {each.results[0].dtype}: compute it in float32."
        elif each.opcode in REFUSED_OPERATIONS:
            yield f"It has a {each.opcode}: {REFUSED_OPERATIONS[each.opcode]}."
        if each.opcode == "reduce" and len(each.results) > 1:
            yield "It has an argmax or argmin: do it on the host."
        for array in each.results:
            if array.dtype in REFUSED_DTYPES:
                yield f"It computes in {array.dtype}: {REFUSED_DTYPES[array.dtype]}."
            if array.dynamic:
                yield "It has a dynamic shape: pad and mask."
            if each.opcode == "all-reduce" and array.shape and array.dtype != "f32":
                yield f"It has an all-reduce in {array.dtype}: reduce in float32."
            if each.opcode == "dot" and array.dtype.startswith(("s", "u")):
                yield "It has an integer matmul, which Neuron computes in float32."


def _in_state_updates(graph: LoweredGraph) -> Iterator[str]:
    *steps, root = graph.instructions.values()
    outputs = len(root.operands) - len(graph.states)
    feeds_an_output = set(root.operands[:outputs])
    for each in reversed(steps):
        if each.name in feeds_an_output:
            feeds_an_output.update(each.operands)
    for name, result in zip(graph.states, root.operands[outputs:], strict=True):
        write = graph.instructions[result]
        while write.opcode in VIEWS:
            write = graph.instructions[write.operands[0]]
        if write.name in feeds_an_output:
            yield f"The state {name} is read after it is written: read it first, and write last."


def _in_interface(spec: GraphSpec, module: nn.Module, graph: LoweredGraph) -> Iterator[str]:
    if not graph.bucket or "." in graph.bucket or hasattr(nn.ModuleDict(), graph.bucket):
        yield f"The bucket name {graph.bucket!r} cannot be a key of a ModuleDict."
    for name, argument in inspect.signature(module.forward).parameters.items():
        if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            yield f"forward takes *{name}: name each input."
        elif argument.default is not None and argument.default is not argument.empty:
            yield f"forward gives {name} a default other than None."
        if name in ("model_name", "forward_mode"):
            yield f"forward takes {name}, a name that NxD reserves."
    for index, (tensor, number) in enumerate(zip(spec.buckets[graph.bucket], graph.inputs, strict=True)):
        if tensor.dtype not in BOUNDARY_DTYPES:
            yield f"Input {index} is {tensor.dtype}: use int32 or a float of at most 32 bits."
        if number < 0:
            yield f"Input {index} is unused."
    returned = results(graph.instructions)
    outputs = returned[: len(returned) - len(graph.states)]
    if not outputs:
        yield "It returns no tensor."
    for index, array in enumerate(outputs):
        if array.dtype not in ("s32", *FLOATS):
            yield f"Output {index} is {array.dtype}: use int32 or a float of at most 32 bits."


def _in_tensors(module: nn.Module, graph: LoweredGraph) -> Iterator[str]:
    for name, _ in module.named_parameters():
        if graph.tensors[name] < 0:
            yield f"The weight {name} is unused."
    for name in graph.written_in_place:
        yield f"{name} is written in place: assign a buffer anew."
    for name, before in module.named_buffers():
        if name not in graph.states:
            yield f"The state {name} is not written: every bucket must write all state."
        elif (graph.states[name].shape, graph.states[name].dtype) != (before.shape, before.dtype):
            yield f"The state {name} changes its shape or dtype."
    for constant in graph.constants.values():
        if constant.numel() > 1:
            yield f"A host tensor of shape {list(constant.shape)} is baked in: make it a weight or an input."
        elif constant.isinf().any():
            yield "It has an infinite constant: mask with a finite number, or padding gives NaN."
