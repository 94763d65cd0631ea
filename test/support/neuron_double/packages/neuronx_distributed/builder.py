import inspect
import re
from concurrent.futures import ThreadPoolExecutor, as_completed
from datetime import datetime
from pathlib import Path

import neuronxcc  # NxD imports the compiler's package even where it only loads
import torch
from torch_neuronx import bench, tracer

from neuronx_distributed.context import NxDParallelState
from neuronx_distributed.model import NxDModel


def _world_size():
    return NxDParallelState.active.world_size if NxDParallelState.active else 1


class ModelBuilder:
    def __init__(self, model, weights_to_skip_layout_optimization=None):
        self.model, self.world_size = model, _world_size()
        self._programs, self._laid_out = {}, False

    def trace(self, args=None, kwargs=None, tag=None, spmd=True):
        if not spmd:
            raise NotImplementedError("MPMD tracing is not currently supported")
        examples = _examples(self.model, args, kwargs)
        tag = f"model_{len(self._programs)}" if tag is None else tag
        if tag in self._programs:
            raise ValueError(f"The tag {tag} is repeated, and would replace the earlier trace")
        if self.world_size != _world_size():
            raise ValueError(f"This builder was made with a world size of {self.world_size}")
        try:
            self._programs[tag] = tracer.record(self.model, examples)
        except Exception as error:
            raise RuntimeError(f"HLO generation failed: {error}") from error
        return self

    def compile(self, priority_model_key=None, compiler_workdir=None, compiler_args=None, max_workers=None):
        if not self._programs:
            raise ValueError("No traces available for compilation. Call trace() first.")
        if priority_model_key and priority_model_key not in self._programs:
            raise ValueError(f"Invalid priority_model_key: {priority_model_key}")
        if self._laid_out:
            raise ValueError("A weight layout has rewritten these traces, so they cannot be compiled again")
        self._laid_out = bool(priority_model_key)
        if compiler_workdir is None or not Path(compiler_workdir).is_absolute():
            raise ValueError("compiler_workdir must be absolute")
        if self.world_size != _world_size():
            raise ValueError("compile belongs inside the parallel state")
        if compiler_args is None or isinstance(compiler_args, str):
            compiler_args = dict.fromkeys(self._programs, compiler_args or "")
        if isinstance(compiler_args, dict) and (missing := set(self._programs) - set(compiler_args)):
            raise ValueError(f"Missing compiler args for buckets: {missing}")
        bench.note(
            "build",
            tags=list(self._programs),
            max_workers=max_workers,
            world_size=self.world_size,
            priority=priority_model_key,
        )
        workdir, neffs = Path(compiler_workdir), {}

        def compile_one(tag):
            neffs[tag] = _compile(self._programs[tag], workdir, compiler_args[tag], tag)

        try:
            if priority_model_key:
                compile_one(priority_model_key)
                # The graph that rearranges the weights has flags of NxD's own choosing.
                _compile(self._programs[priority_model_key], workdir, "--target trn2 --lnc=1", "layout_opt")
            with ThreadPoolExecutor(max_workers) as pool:
                others = [tag for tag in self._programs if tag != priority_model_key]
                for job in as_completed([pool.submit(compile_one, tag) for tag in others]):
                    job.result()
        except Exception as error:
            raise RuntimeError("Compilation process failed") from error
        try:
            return NxDModel(self.world_size, {tag: neffs[tag] for tag in self._programs})
        except Exception as error:
            raise RuntimeError(f"Failed to build NxDModel: {error}") from error


def _examples(model, args, kwargs):
    signature = inspect.signature(model.forward)
    for name, parameter in signature.parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise NotImplementedError("Methods with *args or **kwargs are not supported.")
        if parameter.default is not parameter.empty and parameter.default is not None:
            raise ValueError(f"Parameter '{name}' has a non-None default value")
    args = () if args is None else (args,) if isinstance(args, torch.Tensor) else args
    if not isinstance(args, tuple):
        raise ValueError("args must be either None, a single tensor, or a tuple of tensors")
    if not isinstance(kwargs, dict | None):
        raise ValueError("kwargs must be a dictionary")
    try:
        examples = signature.bind(*args, **(kwargs or {})).arguments
    except TypeError as error:
        raise ValueError(str(error)) from None
    if not examples or not all(isinstance(tensor, torch.Tensor) for tensor in examples.values()):
        raise ValueError("The inputs must be one or more tensors")
    return examples


def _compile(program, workdir, flags, tag):
    try:
        folder = workdir / tag / datetime.now().isoformat().replace(":", "-")
        folder.mkdir(parents=True)
        if not re.search(r"-O\d", flags):
            flags += " -O1"
        if "--logfile" not in flags:
            flags += f" --logfile={folder / 'log-neuron-cc.txt'}"
        neff = neuronxcc.compile_graph(program, flags, tag)
        (folder / "graph.neff").write_bytes(neff)
    except Exception as error:
        raise RuntimeError(f"Compilation failed for {tag}") from error
    return neff
