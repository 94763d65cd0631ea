"""The `cpu` back end: TP=1 in this process, and more as rank processes over gloo on loopback."""

import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qwen25_omni_neuron.backends.cpu import host
from qwen25_omni_neuron.backends.cpu.primitives import tuned
from qwen25_omni_neuron.backends.protocol import Chips, Graph, GraphSpec, RankWeights
from qwen25_omni_neuron.backends.ranks.group import RankGroup
from qwen25_omni_neuron.backends.ranks.loading import load_rank
from qwen25_omni_neuron.layers.collectives import Collectives
from qwen25_omni_neuron.progress import Advance, Progress


class CpuBackend:
    """Runs the graphs as plain PyTorch modules. It ignores compiler flags and chips."""

    stores_graphs = on_neuron = on_gpu = limits_graph_size = calls_are_costly = False
    default_ranks = 1

    def __init__(self, extra_flags: Mapping[str, str], chips: Chips | None, progress: Progress) -> None:
        self._ranks: RankGroup | None = None

    @staticmethod
    def suits_machine() -> bool:
        return True

    @staticmethod
    def default_dtype(parameters: int) -> str:
        float32_fits = 4 * parameters < 0.7 * host.memory_bytes()
        return "float32" if float32_fits and not host.has_bfloat16() else "bfloat16"

    def toolchain(self, spec: GraphSpec, built: Mapping[str, Any] | None) -> dict[str, Any]:
        return {}

    def compile(self, spec: GraphSpec, folder: Path, workdir: Path, advance: Advance) -> None:
        """PyTorch runs the module as it is, so all there is to keep is the list of graphs."""
        signatures = {}
        for bucket, inputs in spec.buckets.items():
            signatures[bucket] = [f"{tensor.dtype}{list(tensor.shape)}" for tensor in inputs]
            advance()
        (folder / "graphs.json").write_text(json.dumps(signatures, indent=1))

    def load(self, spec: GraphSpec, weights: RankWeights, folder: Path, advance: Advance) -> Graph:
        if spec.tensor_parallel_size == 1:
            return LocalGraph(spec, load_rank(spec, weights, 0, Collectives(), advance, swap=tuned))
        if self._ranks is None:
            worker = f"{__package__}.worker"
            self._ranks = RankGroup("cpu", worker, spec.tensor_parallel_size, os.environ, on_host=True)
        self._ranks.load(spec, weights, advance=advance)
        return partial(self._ranks.call, spec)

    def problem(self) -> str | None:
        return self._ranks.problem() if self._ranks else None

    def close(self) -> None:
        if self._ranks is not None:
            self._ranks.close()


class LocalGraph:
    """A `Graph` with one rank, which runs in this process."""

    def __init__(self, spec: GraphSpec, module: torch.nn.Module) -> None:
        self.spec, self.module = spec, module

    def __call__(self, bucket: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        self.spec.check_call(bucket, inputs)
        with torch.inference_mode():
            return self.module(*inputs)
