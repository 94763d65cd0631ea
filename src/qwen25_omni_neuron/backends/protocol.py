"""What a component hands to a back end, and what it gets in return."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.errors import CompiledModelError
from qwen25_omni_neuron.layers.collectives import Collectives
from qwen25_omni_neuron.progress import Advance, Progress

CACHE = "cache"  # the name of the folder in which a compiler keeps its finished graphs
CALLS_IN_FLIGHT = 2  # one runs, and the next is queued behind it, so that the device never waits for the host
FEW_SEQS, MANY_SEQS = 4, 16  # the defaults of max_num_seqs: on the host or a small device, and elsewhere

Outputs = tuple[Tensor, ...]
NamedTensors = Iterator[tuple[str, Tensor]]
Chips = int | str | Sequence[int]  # one chip's id, or several, as `--chips` takes them
RankWeights = Callable[[Shard], NamedTensors]  # picklable; yields each parameter by its dotted path


@dataclass(frozen=True)
class TensorSpec:
    """The shape and dtype of one input."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_range: bool = False  # a constant `arange`, which the back end keeps and no call carries


Inputs = tuple[TensorSpec, ...]


def tensor_spec(dtype: torch.dtype, *shape: int) -> TensorSpec:
    """Makes a `TensorSpec` from a dtype and separate sizes."""
    return TensorSpec(shape, dtype)


def range_spec(length: int) -> TensorSpec:
    """The constant input from which a graph learns a length."""
    return TensorSpec((length,), torch.int32, is_range=True)


def host_range(length: int) -> Tensor:
    """The value of a `range_spec`."""
    return torch.arange(length, dtype=torch.int32)


@dataclass(frozen=True, eq=False)
class GraphCall:
    """One run of a bucket."""

    bucket: str
    inputs: tuple[Tensor, ...]  # on the host, without the constants. They must not change until it ends.
    rows: tuple[int, ...] | None = None  # how many of each output's first rows are needed. None is all.

    def trimmed(self, outputs: Sequence[Tensor]) -> Outputs:
        """The rows of `outputs` that this call asks for."""
        if self.rows is None:
            return tuple(outputs)
        return tuple(output[:count] for output, count in zip(outputs, self.rows, strict=False))


# A component's loaded graphs. A call is queued and returns at once; a back end's calls run in that order.
# Where an output must be copied to this process, the rows that are not needed are left out.
Graph = Callable[[GraphCall], Future[Outputs]]


@dataclass(frozen=True)
class GraphSpec:
    """One component's graphs: a module, and the inputs of its `forward` in each bucket."""

    component: str
    tensor_parallel_size: int
    module: Callable[[Collectives], nn.Module]  # picklable
    buckets: Mapping[str, Inputs]
    layout_bucket: str | None = None  # the graph whose speed the weights should be laid out for
    uniform_rows: bool = False  # a `Linear` gets [..., frames, width], with one request's frames, all alike
    optional: frozenset[str] = frozenset()  # the buckets that only save calls, which a build can do without
    # For a back end that traces at load: how many layers to compile as one, in each bucket. None is whole.
    region_layers: Mapping[str, int | None] = field(default_factory=dict)

    def build(self, collectives: Collectives | None = None) -> nn.Module:
        """One rank's module on the `meta` device. Without `collectives` it only tells shapes."""
        with torch.device("meta"):
            module = self.module(collectives or Collectives(self.tensor_parallel_size))
        return module.requires_grad_(False).eval()

    def call_inputs(self, bucket: str) -> Inputs:
        """The inputs that a call carries: all but the constants."""
        return tuple(each for each in self.buckets[bucket] if not each.is_range)

    def check_call(self, call: GraphCall) -> None:
        """Refuses inputs whose shapes or dtypes are not the bucket's, as a compiled graph would."""
        given = [(tuple(tensor.shape), tensor.dtype) for tensor in call.inputs]
        if given != (wanted := [(each.shape, each.dtype) for each in self.call_inputs(call.bucket)]):
            raise TypeError(f"{self.component} {call.bucket} takes {wanted}, not {given}")

    def arguments(
        self, bucket: str, inputs: Iterable[Tensor], constant: Callable[[int], Tensor] = host_range
    ) -> tuple[Tensor, ...]:
        """The arguments of `forward`: a call's inputs, with the constants in their places."""
        given = iter(inputs)
        return tuple(constant(*each.shape) if each.is_range else next(given) for each in self.buckets[bucket])

    def zero_call(self, bucket: str) -> GraphCall:
        """A valid call of a bucket. The state that it writes is spare, or written again before a read."""
        inputs = self.call_inputs(bucket)
        return GraphCall(bucket, tuple(torch.zeros(each.shape, dtype=each.dtype) for each in inputs))

    def zero_weights(self, shard: Shard) -> NamedTensors:
        """Weights for a compiler, which never reads their values."""
        for name, parameter in self.build().named_parameters():
            yield name, torch.zeros_like(parameter, device="cpu")

    def check_finite(self, bucket: str, outputs: Sequence[Tensor], cure: str | None = None) -> None:
        """Refuses a graph whose outputs hold NaN or infinity. `cure` replaces Neuron's flags to try."""
        if not all(output.isfinite().all() for output in outputs):
            cure = cure or f"other --buckets or --compiler-flags, or with --place {self.component}=cpu"
            raise CompiledModelError(
                f"The {self.component} graph {bucket} returns NaN or infinity. "
                f"If the weights hold none, compile again with {cure}.",
                code="faulty_graph",
            )


def checked_weights(module: nn.Module, weights: NamedTensors) -> NamedTensors:
    """Yields a dense copy of each weight in its parameter's dtype, and refuses any mismatch."""
    wanted = {name: (parameter.shape, parameter.dtype) for name, parameter in module.named_parameters()}
    for name, tensor in weights:
        shape, dtype = wanted.pop(name)
        if tensor.shape != shape:
            raise TypeError(f"{name} must be {list(shape)}, not {list(tensor.shape)}")
        yield name, tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
    if wanted:
        raise TypeError(f"no weights were given for {sorted(wanted)}")


class BucketsFailedError(CompiledModelError):
    """A back end could not compile these buckets of a component."""

    code = "compiler_failed"

    def __init__(self, message: str, buckets: Sequence[str] = (), logs: Sequence[Path] = ()) -> None:
        super().__init__(message)
        self.buckets, self.logs = buckets, logs

    def spares_the_plain_graphs(self, spec: GraphSpec) -> bool:
        """Whether only optional graphs failed."""
        return bool(self.buckets) and spec.optional.issuperset(self.buckets)

    def with_logs(self) -> str:
        """The message and the text of the compiler's logs, to keep when the working folder goes."""
        return "\n".join([str(self), *(log.read_text(errors="replace") for log in self.logs)])


class Backend(Protocol):
    """Compiles and runs graphs. Its class attributes and static methods give a build's defaults."""

    stores_graphs: bool  # or else it runs the module of this release, whichever one compiled the folder
    on_neuron: bool  # its ranks are NeuronCores
    on_gpu: bool  # it runs on the first GPU that CUDA shows, and so does the vocoder beside its DiT
    limits_graph_size: bool  # its compiler may refuse a very large graph
    calls_are_costly: bool  # each call has a fixed cost, which a graph of several steps pays only once
    reads_padding: bool  # a decoder reads its bucket's whole cache length, however few rows are filled
    default_ranks: int
    default_num_seqs: int

    def __init__(self, extra_flags: Mapping[str, str], chips: Chips | None, progress: Progress) -> None:
        """Takes each component's own compiler flags. It starts and imports nothing yet."""

    @staticmethod
    def suits_machine() -> bool:
        """Whether it can be the default here."""

    @staticmethod
    def default_dtype(parameters: int) -> str:
        """What `--dtype auto` means here, for a checkpoint with this many parameters."""

    @staticmethod
    def default_speech_dtype() -> str:
        """The precision of a DiT that runs here, beside language models in bfloat16."""

    @staticmethod
    def device_bytes() -> int | None:
        """The memory of one rank's device, which a build must fit. It is None on the host."""

    def toolchain(self, spec: GraphSpec, built: Mapping[str, Any] | None) -> dict[str, Any]:
        """The versions and flags that shape its files. `built` is the stored recipe, or None to compile."""

    def compile(self, spec: GraphSpec, folder: Path, workdir: Path, advance: Advance) -> None:
        """Writes all that `load` needs into `folder`, and advances once for each bucket.

        `workdir` is for logs and scratch files, and is kept only after a failure. The next attempt
        finds it empty but for `workdir / CACHE`, where a compiler may leave its finished work.
        """

    def load(self, spec: GraphSpec, weights: RankWeights, folder: Path, advance: Advance) -> Graph:
        """Loads the graphs with their weights, and advances once for each of one rank's parameters."""

    def problem(self) -> str | None:
        """Why the loaded graphs can no longer run, if that is known without a call. It must be quick."""

    def close(self) -> None:
        """Frees what `load` took, such as processes. It may be called again, and during a load."""
