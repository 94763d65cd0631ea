"""The `neuron` back end: the SDK's calls, in order."""

import sys
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import Tensor

from qwen25_omni_neuron.backends.blocking import DeviceThread
from qwen25_omni_neuron.backends.neuron import compiler, sdk
from qwen25_omni_neuron.backends.neuron.cores import CORE_BYTES, CORES_IN_A_CHIP, claim_cores
from qwen25_omni_neuron.backends.protocol import (
    MANY_SEQS,
    BucketsFailedError,
    Chips,
    Graph,
    GraphCall,
    GraphSpec,
    Outputs,
    RankWeights,
    checked_weights,
)
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.errors import CompiledModelError, EngineError, InputError
from qwen25_omni_neuron.layers.collectives import Collectives
from qwen25_omni_neuron.progress import Advance, Progress

MODEL_FILE = "model.pt"
LAYOUT_LOG = "layout-failure.txt"

_device = threading.Lock()  # a core runs one graph at a time
_world_sizes: dict[Any, int] = {}  # by NxD module: the TP degree that this process has used it with


class OnNeuron:
    """What the back ends of both Neuron SDKs have in common."""

    stores_graphs = on_neuron = limits_graph_size = calls_are_costly = reads_padding = True
    on_gpu = False
    default_ranks, default_num_seqs = CORES_IN_A_CHIP, MANY_SEQS

    def __init__(self, extra_flags: Mapping[str, str], chips: Chips | None, progress: Progress) -> None:
        self._extra_flags, self._chips, self._progress = extra_flags, chips, progress

    @staticmethod
    def default_dtype(parameters: int) -> str:
        return "bfloat16"

    @staticmethod
    def default_speech_dtype() -> str:
        return "bfloat16"

    @staticmethod
    def device_bytes() -> int | None:
        return CORE_BYTES


class NeuronBackend(OnNeuron):
    """Traces, compiles and runs the graphs on Trainium, with NeuronX Distributed (NxD)."""

    def __init__(self, extra_flags: Mapping[str, str], chips: Chips | None, progress: Progress) -> None:
        super().__init__(extra_flags, chips, progress)
        self._thread = DeviceThread()

    @staticmethod
    def suits_machine() -> bool:
        return bool(sdk.devices()) and not sdk.is_native()

    def toolchain(self, spec: GraphSpec, built: Mapping[str, Any] | None) -> dict[str, Any]:
        versions = {f"sdk.{name}": version for name, version in sdk.versions(compiling=built is None).items()}
        if built and (key := f"sdk.{sdk.COMPILER}") in built:
            versions.setdefault(key, built[key])  # a host that only runs may have no compiler
        return versions | {"flags": self._flags(spec), "flags.layout_bucket": spec.layout_bucket}

    def compile(self, spec: GraphSpec, folder: Path, workdir: Path, advance: Advance) -> None:
        compiler.check_environment()
        with compiler.watching(spec, workdir, advance):
            try:
                model = self._build(spec, workdir / "first")
            except BucketsFailedError as error:
                if spec.layout_bucket is None or error.spares_the_plain_graphs(spec):
                    raise
                # The working folder goes once the build succeeds, so the reason is kept beside the graphs.
                logs = [log.read_text(errors="replace") for log in workdir.glob(f"first/*/*/{compiler.LOG}")]
                (folder / LAYOUT_LOG).write_text("\n".join([str(error), *logs]))
                self._progress.warn(
                    f"The weight layout of the {spec.component} failed, so it is left out and decoding may "
                    f"be slower. The reason will be in {LAYOUT_LOG}, beside its graphs."
                )
                model = self._build(replace(spec, layout_bucket=None), workdir / "without-layout")
        model.save(str(folder / MODEL_FILE))

    def _build(self, spec: GraphSpec, workdir: Path) -> Any:
        """Traces and compiles. NxD rewrites its traces for a layout, so each attempt makes its own."""
        size = spec.tensor_parallel_size
        nxd = self._nxd(size)
        layers = import_module("neuronx_distributed.parallel_layers")
        all_reduce = layers.reduce_from_tensor_model_parallel_region
        collectives = Collectives(size, all_reduce, layers.gather_from_tensor_model_parallel_region)
        with nxd.NxDParallelState(world_size=size, tensor_model_parallel_size=size):
            # Real tensors, as in AWS's examples. Their values are never read.
            builder = nxd.ModelBuilder(spec.build(collectives).to_empty(device="cpu"))
            for bucket in spec.buckets:
                try:
                    builder.trace(args=spec.arguments(bucket, spec.zero_call(bucket).inputs), tag=bucket)
                except RuntimeError as error:
                    raise compiler.failure(spec, workdir, error, bucket) from error
            try:
                return builder.compile(
                    priority_model_key=spec.layout_bucket,
                    compiler_workdir=str(workdir),
                    compiler_args=self._flags(spec),
                    max_workers=compiler.workers(len(spec.buckets)),
                )
            except RuntimeError as error:
                raise compiler.failure(spec, workdir, error) from error

    def load(self, spec: GraphSpec, weights: RankWeights, folder: Path, advance: Advance) -> Graph:
        if (folder / LAYOUT_LOG).exists():
            self._progress.say(f"The {spec.component} has no weight layout. See {folder / LAYOUT_LOG}.")
        size, module = spec.tensor_parallel_size, spec.build()
        nxd = self._nxd(size)
        shards: list[dict[str, Tensor]] = [{} for _ in range(size)]
        ranks = [checked_weights(module, weights(Shard(rank, size))) for rank in range(size)]
        # A tensor goes to all ranks before the next is read, while its pages are still in memory.
        for parts in zip(*ranks, strict=True):
            for shard, (name, tensor) in zip(shards, parts, strict=True):
                shard[name] = tensor
            advance()
        try:
            model = nxd.NxDModel.load(str(folder / MODEL_FILE))
            # Where restoring fails, NxD only warns, and returns a module that is called differently.
            if not isinstance(model, nxd.NxDModel):
                raise ValueError("NxD could not restore it")
            with _device:  # only now, so that reading files holds up no running request
                model.set_weights(shards)
                model.to_neuron()
        except ValueError as error:
            message = f"{folder / MODEL_FILE} cannot be used: {error}. Delete it, and compile again."
            raise CompiledModelError(message, code="damaged_build") from error
        except RuntimeError as error:
            other = " If that finds nothing, compile with --no-weight-layout." if spec.layout_bucket else ""
            raise _device_error(f"loading {spec.component}", error, other) from error
        for bucket in spec.buckets:  # so that a fault shows now, and no request pays for a first call
            spec.check_finite(bucket, _call(spec, model, spec.zero_call(bucket)))
        return self._thread.graph(spec, partial(_call, spec, model))

    def problem(self) -> str | None:
        """Always None: there is no rank process to watch, so a fault shows only in a call."""
        return None

    def close(self) -> None:
        """Waits for the queued calls. The runtime frees a model's memory with its last reference."""
        self._thread.close()

    def _flags(self, spec: GraphSpec) -> str:
        return compiler.flags(self._extra_flags.get(spec.component, ""))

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


def _call(spec: GraphSpec, model: Any, call: GraphCall) -> Outputs:
    """Runs one call. NxD takes every input from the host, constants too, and returns every output whole."""
    arguments = spec.arguments(call.bucket, (tensor.contiguous() for tensor in call.inputs))
    try:
        with _device:
            return tuple(model(*arguments, model_name=call.bucket))
    except RuntimeError as error:
        raise _device_error(f"running {spec.component} {call.bucket}", error) from error


def _device_error(doing: str, error: Exception, other_cure: str = "") -> EngineError:
    message = f"The Neuron runtime failed while {doing}: {error}. Run `qwen25-omni doctor`, and restart."
    return EngineError(message + other_cure, code="device_error")
