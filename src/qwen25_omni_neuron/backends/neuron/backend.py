"""The `neuron` back end: the SDK's calls, in order."""

import sys
import threading
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qwen25_omni_neuron.backends.neuron import compiler, sdk
from qwen25_omni_neuron.backends.neuron.cores import Chips, claim_cores
from qwen25_omni_neuron.backends.protocol import Graph, GraphSpec, RankWeights, checked_weights
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.errors import CompiledModelError, EngineError, InputError
from qwen25_omni_neuron.layers.collectives import Collectives
from qwen25_omni_neuron.progress import Advance, Progress

MODEL_FILE = "model.pt"

_device = threading.Lock()  # a core runs one graph at a time
_world_sizes: dict[Any, int] = {}  # for the imported SDK, the one that it has been used with


class NeuronBackend:
    def __init__(self, extra_flags: Mapping[str, str], chips: Chips | None, progress: Progress) -> None:
        self._extra_flags, self._chips, self._progress = extra_flags, chips, progress

    def toolchain(self, spec: GraphSpec, *, compiling: bool) -> dict[str, Any]:
        versions = {f"sdk.{name}": version for name, version in sdk.versions(compiling=compiling).items()}
        return versions | {f"flags.{bucket}": flags for bucket, flags in self._flags(spec).items()}

    def compile(self, spec: GraphSpec, folder: Path, workdir: Path, advance: Advance) -> None:
        size = spec.tensor_parallel_size
        nxd = self._nxd(size)
        layers = import_module("neuronx_distributed.parallel_layers")
        all_reduce = layers.reduce_from_tensor_model_parallel_region
        collectives = Collectives(size, all_reduce, layers.gather_from_tensor_model_parallel_region)
        with nxd.NxDParallelState(world_size=size, tensor_model_parallel_size=size):
            # Real tensors, as in AWS's examples. Their values are never read.
            builder = nxd.ModelBuilder(spec.build(collectives).to_empty(device="cpu"))
            for bucket, inputs in spec.buckets.items():
                examples = tuple(torch.zeros(each.shape, dtype=each.dtype) for each in inputs)
                try:
                    builder.trace(args=examples, tag=bucket)
                except RuntimeError as error:
                    raise compiler.failure(spec, workdir, error, bucket) from error
            flags, workers = self._flags(spec), compiler.workers(len(spec.buckets))
            try:
                with compiler.watching(workdir, advance):
                    model = builder.compile(
                        compiler_workdir=str(workdir), compiler_args=flags, max_workers=workers
                    )
            except RuntimeError as error:
                raise compiler.failure(spec, workdir, error) from error
        model.save(str(folder / MODEL_FILE))

    def load(self, spec: GraphSpec, weights: RankWeights, folder: Path, advance: Advance) -> Graph:
        size, module = spec.tensor_parallel_size, spec.build()
        nxd = self._nxd(size)
        shards: list[dict[str, Tensor]] = [{} for _ in range(size)]
        ranks = [checked_weights(module, weights(Shard(rank, size))) for rank in range(size)]
        # A tensor goes to all ranks before the next is read, while its pages are still in memory.
        for parts in zip(*ranks, strict=True):
            for shard, (name, tensor) in zip(shards, parts, strict=True):
                shard[name] = tensor
            advance()
        with _device:
            try:
                model = nxd.NxDModel.load(str(folder / MODEL_FILE))
                # Where restoring fails, NxD only warns, and returns a module that is called differently.
                if not isinstance(model, nxd.NxDModel):
                    raise ValueError("NxD could not restore it")
                model.set_weights(shards)
                model.to_neuron()
            except ValueError as error:
                message = f"{folder / MODEL_FILE} cannot be used: {error}. Delete it, and compile again."
                raise CompiledModelError(message, code="damaged_build") from error
            except RuntimeError as error:
                raise _device_error(f"loading {spec.component}", error) from error
        return partial(_call, spec, model)

    def close(self) -> None:
        """The runtime frees a model's memory with its last reference."""

    def _flags(self, spec: GraphSpec) -> dict[str, str]:
        extra = self._extra_flags.get(spec.component, "")
        return {bucket: compiler.flags(bucket, extra) for bucket in spec.buckets}

    def _nxd(self, world_size: int) -> Any:
        used = _world_sizes.get(sys.modules.get("neuronx_distributed"), world_size)
        if used != world_size:
            message = f"This process has used Neuron at TP={used}, so TP={world_size} needs a new process."
            raise InputError(message, code="world_size_conflict")
        if warning := claim_cores(world_size, self._chips):
            self._progress.warn(warning)
        self._chips = None  # applied, or warned of
        nxd = sdk.import_nxd()
        _world_sizes[nxd] = world_size
        return nxd


def _call(spec: GraphSpec, model: Any, bucket: str, *inputs: Tensor) -> tuple[Tensor, ...]:
    spec.check_call(bucket, inputs)  # NxD routes by shape, and would not notice a wrong dtype
    try:
        with _device:
            return tuple(model(*(tensor.contiguous() for tensor in inputs), model_name=bucket))
    except RuntimeError as error:
        raise _device_error(f"running {spec.component} {bucket}", error) from error


def _device_error(doing: str, error: Exception) -> EngineError:
    message = f"The Neuron runtime failed while {doing}: {error}. Run `qwen25-omni doctor`, and restart."
    return EngineError(message, code="device_error")
