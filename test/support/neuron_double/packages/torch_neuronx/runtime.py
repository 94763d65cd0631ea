"""Runs a recorded program on all ranks in lockstep."""

import os
from functools import cache
from operator import attrgetter

import torch
from torch.utils import _pytree as tree

from torch_neuronx import ENVIRONMENT
from torch_neuronx.tracer import Value

_world_sizes = set()


def claim_cores(world_size, lnc):
    for name in ("NEURON_RT_VISIBLE_CORES", "NEURON_RT_NUM_CORES", "NEURON_LOGICAL_NC_CONFIG"):
        if os.environ.get(name) != ENVIRONMENT.get(name):
            raise RuntimeError(f"{name} was set after the SDK was imported")
    if ENVIRONMENT.get("NEURON_LOGICAL_NC_CONFIG") != str(lnc):
        raise RuntimeError(f"NEURON_LOGICAL_NC_CONFIG does not match --lnc={lnc}")
    if _visible_cores() < world_size:
        raise RuntimeError(f"{world_size} cores are needed, and {_visible_cores()} are visible")
    if _world_sizes - {world_size}:
        raise RuntimeError("The models of one process must have one world size")
    _world_sizes.add(world_size)


def _visible_cores():
    if "NEURON_RT_VISIBLE_CORES" not in ENVIRONMENT:
        return int(ENVIRONMENT.get("NEURON_RT_NUM_CORES", 0))
    spans = [span.split("-") for span in ENVIRONMENT["NEURON_RT_VISIBLE_CORES"].split(",")]
    return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)


@torch.inference_mode()
def run(program, inputs, weights, states):
    """Updates each rank's `states`, and returns rank 0's outputs."""
    ranks = []
    for own_weights, own_states in zip(weights, states, strict=True):
        values = {entry[0].number: inputs[name].clone() for name, entry in program.inputs.items()}
        values |= {entry[0].number: own_weights[key] for key, entry in program.weights.items()}
        values |= {entry[0].number: own_states[key] for key, entry in program.states.items()}
        ranks.append(values)
    for step in program.steps:
        for values, result in zip(ranks, _results(step, ranks), strict=True):
            tensors = result if isinstance(result, list | tuple) else [result]
            for value, tensor in zip(step.results, tensors, strict=True):
                values[value.number] = tensor
    for values, own_states in zip(ranks, states, strict=True):
        own_states |= {key: values[value.number].contiguous() for key, value in program.new_states.items()}
    with torch.inference_mode(False):
        return tree.tree_map_only(Value, lambda value: _copy(ranks[0][value.number]), program.outputs)


def _results(step, ranks):
    if step.name == "constant":
        return [step.args[0].clone() for _ in ranks]
    if step.name in ("all_reduce", "all_gather"):
        parts = [values[step.args[0].number] for values in ranks]
        if step.name == "all_gather":
            return [torch.cat(parts, dim=-1) for _ in ranks]
        total = sum(parts)
        return [part.copy_(total) for part in parts]
    if step.name.startswith("_softmax.") and (ranks[0][step.args[0].number].amax(step.args[1]) < -1e29).any():
        raise RuntimeError("A softmax row is wholly masked, which neuronx-cc before 2.28 turns into NaN")
    operation = _operation(step.name)
    return [
        operation(*_fill(step.args, values), **{key: _fill(arg, values) for key, arg in step.kwargs.items()})
        for values in ranks
    ]


def _fill(argument, values):
    if type(argument) in (list, tuple):
        return [_fill(item, values) for item in argument]
    return values[argument.number] if type(argument) is Value else argument


def _copy(tensor):
    return tensor.clone(memory_format=torch.contiguous_format)


@cache
def _operation(name):
    return attrgetter(name)(torch.ops.aten)
