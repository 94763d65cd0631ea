"""The `cpu` back end: TP=1 in this process, and more as rank processes over gloo on loopback."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from qwen25_omni_neuron.backends.blocking import DeviceThread
from qwen25_omni_neuron.backends.cpu import host
from qwen25_omni_neuron.backends.cpu.rank import CpuRank
from qwen25_omni_neuron.backends.protocol import FEW_SEQS, Chips, Graph, GraphSpec, RankWeights
from qwen25_omni_neuron.backends.pytorch.listing import list_graphs
from qwen25_omni_neuron.backends.ranks.group import RankGroup
from qwen25_omni_neuron.progress import Advance, Progress


class CpuBackend:
    """Runs the graphs as plain PyTorch modules. It ignores compiler flags and chips."""

    stores_graphs = on_neuron = on_gpu = limits_graph_size = calls_are_costly = reads_padding = False
    default_ranks, default_num_seqs = 1, FEW_SEQS

    def __init__(self, extra_flags: Mapping[str, str], chips: Chips | None, progress: Progress) -> None:
        self._ranks: RankGroup | None = None
        self._thread = DeviceThread()

    @staticmethod
    def suits_machine() -> bool:
        return True

    @staticmethod
    def default_dtype(parameters: int) -> str:
        float32_fits = 4 * parameters < 0.7 * host.memory_bytes()
        return "float32" if float32_fits and not host.has_bfloat16() else "bfloat16"

    @staticmethod
    def default_speech_dtype() -> str:
        return "float32"

    @staticmethod
    def device_bytes() -> int | None:
        return None

    def toolchain(self, spec: GraphSpec, built: Mapping[str, Any] | None) -> dict[str, Any]:
        return {}

    def compile(self, spec: GraphSpec, folder: Path, workdir: Path, advance: Advance) -> None:
        list_graphs(spec, folder, advance)

    def load(self, spec: GraphSpec, weights: RankWeights, folder: Path, advance: Advance) -> Graph:
        if spec.tensor_parallel_size == 1:
            return self._thread.graph(spec, CpuRank().load(spec, weights, advance))
        if self._ranks is None:
            worker = f"{__package__}.worker"
            self._ranks = RankGroup("cpu", worker, spec.tensor_parallel_size, os.environ, on_host=True)
        self._ranks.load(spec, weights, advance=advance)
        return partial(self._ranks.submit, spec)

    def problem(self) -> str | None:
        return self._ranks.problem() if self._ranks else None

    def close(self) -> None:
        self._thread.close()
        if self._ranks is not None:
            self._ranks.close()
