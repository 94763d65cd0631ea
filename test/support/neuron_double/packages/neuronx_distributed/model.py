import pickle
import warnings

import torch
from torch.utils import _pytree as tree
from torch_neuronx import bench, runtime
from torch_neuronx.tracer import Value


class TorchScriptNxDModel(torch.nn.Module):
    def forward(self, args: list[torch.Tensor] | None, kwargs: dict[str, torch.Tensor] | None):
        raise RuntimeError("Model not initialized. Call set_weights() followed by to_neuron()")


def _layout(entries):
    return {key: (shape, dtype) for key, (_, shape, dtype) in entries.items()}


class NxDModel(torch.nn.Module):
    def __init__(self, world_size, neffs):
        super().__init__()
        self.world_size, self.loaded_on_neuron = world_size, False
        self._neffs, self._programs, self._lncs = neffs, {}, set()
        for tag, neff in neffs.items():
            torch.nn.ModuleDict()[tag] = torch.nn.Identity()  # NxD keeps its buckets in one
            self._programs[tag], lnc = pickle.loads(neff)
            self._lncs.add(lnc)
        self._first = next(iter(self._programs.values()))
        if any(_layout(program.states) != _layout(self._first.states) for program in self._programs.values()):
            raise ValueError("the buckets have differing state")
        self.weights = [{} for _ in range(world_size)]
        self.states, self._called = [], set()

    def save(self, path_to_save, save_weights=False):
        if save_weights:
            raise NotImplementedError("The double saves no weights")
        for tag, program in self._programs.items():
            if not any(isinstance(leaf, Value) for leaf in tree.tree_leaves(program.outputs)):
                raise RuntimeError(f"{tag} returns no tensor")
        contents = {"double": pickle.dumps((self.world_size, self._neffs))}
        torch.jit.save(torch.jit.script(TorchScriptNxDModel()), path_to_save, _extra_files=contents)

    @classmethod
    def load(cls, path_to_model, start_rank=None, local_ranks_size=None):
        contents = {"double": b""}
        script = torch.jit.load(path_to_model, _extra_files=contents)
        if script.original_name != TorchScriptNxDModel.__name__:
            raise ValueError("The Torchscript Model Supplied was not produced with the NxDModel.save method.")
        world_size, neffs = pickle.loads(contents["double"])
        ranks_agree = (start_rank, local_ranks_size) in [(None, None), (None, world_size), (0, world_size)]
        if bench.orders()["fail_restore"] or not ranks_agree:
            warnings.warn("Unable to reconstruct NxDModel from torchscript model", stacklevel=2)
            return script
        return cls(world_size, neffs)

    def set_weights(self, sharded_checkpoint):
        if self.loaded_on_neuron:
            raise ValueError("set_weights() was called when the model was already loaded on neuron.")
        if not isinstance(sharded_checkpoint, list) or len(sharded_checkpoint) != self.world_size:
            raise RuntimeError(f"Expected a list of {self.world_size} checkpoints")
        for shard in sharded_checkpoint:
            self._check_weights(shard)
        self.weights = [
            {key: tensor.clone() for key, tensor in shard.items()} for shard in sharded_checkpoint
        ]

    def to_neuron(self):
        if self.loaded_on_neuron:
            return
        self._check_weights(self.weights[0])
        for lnc in self._lncs:
            runtime.claim_cores(self.world_size, lnc)
        layout = _layout(self._first.states)
        self.states = [
            {key: torch.zeros(shape, dtype=dtype) for key, (shape, dtype) in layout.items()}
            for _ in range(self.world_size)
        ]
        self.loaded_on_neuron = True
        bench.note("load", tags=list(self._programs), world_size=self.world_size)

    def replace_weights(self, sharded_checkpoint):
        self.loaded_on_neuron = False
        self.set_weights(sharded_checkpoint)
        self.to_neuron()

    def read_from_neuron_buffer(self, buffer_key, rank):
        return self._buffer(buffer_key, rank).clone()

    @torch.inference_mode()
    def write_to_neuron_buffer(self, tensor, buffer_key, rank):
        buffer = self._buffer(buffer_key, rank)
        if tensor.shape != buffer.shape:
            raise KeyError(f"Cannot write tensor of shape {tensor.shape} to {buffer_key}")
        buffer.copy_(tensor)

    def forward(self, *args, model_name=None, forward_mode="default", **kwargs):
        if not self.loaded_on_neuron:
            raise RuntimeError("Model not initialized. Call set_weights() followed by to_neuron()")
        assert forward_mode == "default", "the double has only the default mode"
        # Positional arguments fill the optional parameters too, which some buckets were traced without.
        names = max((program.inputs for program in self._programs.values()), key=len)
        assert len(args) <= len(names), "too many positional args"
        inputs = dict(zip(names, args, strict=False), **kwargs)
        tag = self._route(inputs, model_name)
        program, fault = self._programs[tag], bench.orders()["faults"].get(tag)
        for name, tensor in inputs.items():
            _check_tensor(name, tensor, *program.inputs[name][1:])
        if tag not in self._called:
            self._called.add(tag)
            bench.note("first call", tag=tag)
        if fault == "crash":
            raise RuntimeError("Failed to execute the model status=1003")
        outputs = runtime.run(program, inputs, self.weights, self.states)
        return tree.tree_map(lambda output: output * torch.nan, outputs) if fault == "nan" else outputs

    def _route(self, inputs, model_name):
        shapes = {name: tensor.shape for name, tensor in inputs.items()}
        tags = [
            tag
            for tag, program in self._programs.items()
            if shapes == {name: entry[1] for name, entry in program.inputs.items()}
        ]
        if not tags:
            raise KeyError(str(shapes))
        assert model_name is not None or len(tags) == 1, "the route is ambiguous, and model_name is missing"
        assert model_name in (None, *tags), f"the shapes route to {tags}, not to {model_name}"
        return model_name or tags[0]

    def _buffer(self, key, rank):
        assert self.loaded_on_neuron, "Model must be loaded on neuron before calling these methods"
        return (self.weights[rank] | self.states[rank])[key]

    def _check_weights(self, shard):
        wanted = _layout(self._first.weights)
        for key in wanted.keys() - shard.keys():
            raise RuntimeError(f"Missing weight tensor with key {key}")
        for key in shard.keys() - wanted.keys():
            raise RuntimeError(f"Unexpected weight tensor with key {key}")
        for key, tensor in shard.items():
            _check_tensor(key, tensor, *wanted[key])


def _check_tensor(name, tensor, shape, dtype):
    if (tensor.shape, tensor.dtype) != (shape, dtype):
        raise RuntimeError(f"{name} must be {dtype}{list(shape)}, not {tensor.dtype}{list(tensor.shape)}")
    if tensor.device.type != "cpu" or not tensor.is_contiguous():
        raise RuntimeError(f"{name} must be a contiguous CPU tensor")
