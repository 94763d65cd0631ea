"""Records one call of a module as a list of ATen operations. Nothing else of the module survives."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as tree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

READS_VALUES = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "is_nonzero"}


@dataclass(frozen=True)
class Value:
    number: int


class Step(NamedTuple):
    name: str  # an ATen overload, "constant", "all_reduce" or "all_gather"
    args: tuple
    kwargs: dict
    results: list


@dataclass
class Program:
    inputs: dict  # each of these three maps a name to (Value, shape, dtype)
    weights: dict
    states: dict
    steps: list
    outputs: object  # Values, in the structure that `forward` returned
    new_states: dict = field(default_factory=dict)
    has_float64: bool = False


class Recorder(TorchDispatchMode):
    active = None

    def __init__(self):
        super().__init__()
        self.steps, self.values, self.alive = [], {}, []

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or each process would spend seconds importing Dynamo

    def define(self, tensor):
        self.values[id(tensor)] = Value(len(self.alive))
        self.alive.append(tensor)
        return self.values[id(tensor)]

    def refer(self, structure):
        try:
            return tree.tree_map_only(torch.Tensor, lambda tensor: self.values[id(tensor)], structure)
        except KeyError:
            raise ValueError("a tensor is neither an input, a parameter nor a buffer") from None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__.partition(".")[0]
        masked = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
        if name in READS_VALUES or masked:
            raise ValueError(f"{name} depends on a tensor's values")
        if name.endswith("split_with_sizes"):
            raise ValueError("a split with a list of sizes gives wrong data without functionalization")
        if name == "lift_fresh":
            self.steps.append(Step("constant", (args[0].clone(),), {}, [self.define(args[0])]))
            return args[0]
        operands = self.refer((args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        self.steps.append(Step(func.__name__, *operands, list(map(self.define, tree.tree_leaves(result)))))
        return result

    def collective(self, name, tensor, ranks):
        operands = self.refer((tensor,))
        with _disable_current_modes():
            result = tensor.mul_(ranks) if name == "all_reduce" else torch.cat([tensor] * ranks, dim=-1)
        self.steps.append(Step(name, operands, {}, [self.define(result)]))
        return result


class _NoHostReads(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.tolist, torch.Tensor.numpy):
            raise ValueError(f"{func.__name__} depends on a tensor's values")
        return func(*args, **(kwargs or {}))


@torch.inference_mode(False)
@torch.no_grad()
def record(module, examples):
    if len(set(map(id, examples.values()))) < len(examples):
        raise ValueError("one tensor is given as two inputs, which would be merged")
    places = {
        f"{path}.{name}".lstrip("."): (table, name, tensor)
        for path, child in module.named_modules()
        for table in (child._parameters, child._buffers)
        for name, tensor in table.items()
        if tensor is not None
    }
    if any(tensor.is_meta for tensor in [*examples.values(), *(place[2] for place in places.values())]):
        raise ValueError("the tracer is not known to take meta tensors")
    recorder = Recorder.active = Recorder()
    inputs = {name: torch.zeros(tensor.shape, dtype=tensor.dtype) for name, tensor in examples.items()}
    held = {key: torch.zeros(place[2].shape, dtype=place[2].dtype) for key, place in places.items()}
    signature, stored = (
        {key: (recorder.define(tensor), tensor.shape, tensor.dtype) for key, tensor in group.items()}
        for group in (inputs, held)
    )
    try:
        for key, (table, name, _) in places.items():
            table[name] = held[key]
        with _NoHostReads(), recorder:
            outputs = module(**inputs)
        changed = {
            key: table[name] for key, (table, name, _) in places.items() if table[name] is not held[key]
        }
    finally:
        Recorder.active = None
        for table, name, tensor in places.values():
            table[name] = tensor
    _check_state(module, held, changed)
    return Program(
        inputs=signature,
        weights={key: entry for key, entry in stored.items() if key not in changed},
        states={key: stored[key] for key in changed},
        steps=recorder.steps,
        outputs=recorder.refer(outputs),
        new_states=recorder.refer(changed),
        has_float64=any(getattr(tensor, "dtype", None) == torch.float64 for tensor in recorder.alive),
    )


def _check_state(module, held, changed):
    for key, tensor in held.items():
        if tensor._version:
            raise ValueError(f"{key} is written in place")
    for key, tensor in changed.items():
        if key in dict(module.named_parameters()):
            raise ValueError(f"{key} is a parameter, and only a buffer can be state")
        if (tensor.shape, tensor.dtype) != (held[key].shape, held[key].dtype):
            raise ValueError(f"the state {key} changes its shape or dtype")
