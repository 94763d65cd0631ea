"""The `cuda` back end: one GPU, driven from this process."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from qwen25_omni_neuron.backends.cuda.rank import CudaRank
from qwen25_omni_neuron.backends.protocol import (
    MANY_SEQS,
    Chips,
    Graph,
    GraphCall,
    GraphSpec,
    Outputs,
    RankWeights,
)
from qwen25_omni_neuron.backends.pytorch.listing import list_graphs
from qwen25_omni_neuron.background import WorkQueue
from qwen25_omni_neuron.errors import EngineError, InputError
from qwen25_omni_neuron.progress import Advance, Progress


class CudaBackend:
    """Captures each bucket as a CUDA graph when it loads. It ignores compiler flags and chips."""

    on_gpu = calls_are_costly = reads_padding = True
    stores_graphs = on_neuron = limits_graph_size = False
    default_ranks, default_num_seqs = 1, MANY_SEQS

    def __init__(self, extra_flags: Mapping[str, str], chips: Chips | None, progress: Progress) -> None:
        self._progress = progress
        self._gpu: tuple[CudaRank, WorkQueue] | None = None  # with the thread that waits for its calls

    @staticmethod
    def suits_machine() -> bool:
        return torch.cuda.is_available()

    @staticmethod
    def default_dtype(parameters: int) -> str:
        _require_gpu()
        return _fastest_dtype()

    @staticmethod
    def default_speech_dtype() -> str:
        return _fastest_dtype()

    @staticmethod
    def device_bytes() -> int | None:
        _require_gpu()
        return torch.cuda.get_device_properties(0).total_memory

    def toolchain(self, spec: GraphSpec, built: Mapping[str, Any] | None) -> dict[str, Any]:
        return {}

    def compile(self, spec: GraphSpec, folder: Path, workdir: Path, advance: Advance) -> None:
        list_graphs(spec, folder, advance)

    def load(self, spec: GraphSpec, weights: RankWeights, folder: Path, advance: Advance) -> Graph:
        _require_gpu()
        with _explained(f"loading the {spec.component}"):
            rank, collector = self._gpu = self._gpu or (CudaRank(), WorkQueue("qwen25-omni-device"))
            graph = partial(_submit, spec, rank, rank.load(spec, weights, advance), collector)
        with self._progress.task(f"Capturing {spec.component}", len(spec.buckets), "graphs") as captured:
            for bucket in spec.buckets:
                outputs = graph(spec.zero_call(bucket)).result()
                spec.check_finite(
                    bucket, outputs, cure="float32 as --dtype and --speech-dtype, or --backend cpu"
                )
                captured()
        return graph

    def problem(self) -> str | None:
        """Always None: there is no rank process to watch, so a fault shows only in a call."""
        return None

    def close(self) -> None:
        """Waits for the queued calls. PyTorch frees the memory with the graphs' last reference."""
        gpu, self._gpu = self._gpu, None
        if gpu:
            gpu[1].drain()


def _submit(
    spec: GraphSpec,
    rank: CudaRank,
    run: Callable[[GraphCall], Outputs],
    collector: WorkQueue,
    call: GraphCall,
) -> Future[Outputs]:
    spec.check_call(call)
    with _explained(doing := f"running {spec.component} {call.bucket}"):
        outputs, filled = rank.launch(run, call)

    def collect() -> Outputs:
        with _explained(doing):
            filled.synchronize()
        return outputs

    return collector.submit(collect)


@contextmanager
def _explained(doing: str) -> Iterator[None]:
    """Turns PyTorch's errors into one that names the cure. After most, the process cannot use the GPU."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        free, total = (count / 1e9 for count in torch.cuda.mem_get_info(0))
        raise EngineError(
            f"The GPU ran out of memory while {doing}: {free:.1f} of its {total:.1f} GB are free. Stop what "
            "else uses it (see `nvidia-smi`), choose another with CUDA_VISIBLE_DEVICES, or compile again "
            "with a lower --kv-cache-tokens, fewer --components, or the 3B.",
            code="device_error",
        ) from error
    except RuntimeError as error:
        message = f"The GPU failed while {doing}: {error}. Run `qwen25-omni doctor`, and restart."
        raise EngineError(message, code="device_error") from error


def _fastest_dtype() -> str:
    has_bfloat16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if has_bfloat16 else "float32"


def _require_gpu() -> None:
    if torch.cuda.is_available():
        return
    cause = "PyTorch sees none. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, and give a container --gpus all"
    if torch.version.cuda is None:
        cause = f"PyTorch {torch.__version__} is built without CUDA. Install a build that has it"
    raise InputError(
        f"The cuda back end needs an NVIDIA GPU, but {cause}. Without a GPU, compile with --backend cpu.",
        code="no_gpu",
    )
