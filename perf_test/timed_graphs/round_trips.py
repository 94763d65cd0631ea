"""Times calls through four rank processes whose graphs return at once, and counts their bytes."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from sleeping import blank_weights, sleeping

from qwen25_omni_neuron.backends import protocol
from qwen25_omni_neuron.backends.cpu.backend import CpuBackend
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.compilation.recipes import graph_spec
from qwen25_omni_neuron.components.settings import make_settings
from qwen25_omni_neuron.diagnostics.bench.machine import timed
from qwen25_omni_neuron.progress import Progress, ignore

RANKS, CALLS = 4, 300
CASES = {
    "Thinker step at batch 4": ("thinker", "decode_4x2048"),
    "DiT step of 8 blocks": ("dit", "blocks_8_evaluations_4"),
}


def measure(standin: Path, scratch: Path) -> Iterator[tuple[str, float, None]]:
    """Yields the figures for Trainium's buckets at 4 slots. None of them has a projection."""
    config = open_checkpoint(standin).config
    # A stand-in may be shallow, and the size of the DiT's left context follows its look-back layers.
    dit = replace(config.speech.dit, num_hidden_layers=2, look_backward_layers=(0, 1), look_ahead_layers=())
    config = replace(config, speech=replace(config.speech, dit=dit))
    settings = make_settings(
        config, backend="neuron-native", tensor_parallel_size=RANKS, max_num_seqs=4, speech_dtype="float32"
    )
    torch.set_num_threads(1)  # as on the engine's thread
    with closing(CpuBackend({}, None, Progress(False))) as backend:
        for name, (component, bucket) in CASES.items():
            spec = sleeping(graph_spec(component, config, settings), {bucket: (0, 0)})
            call, sent = _caller(backend.load(spec, blank_weights, scratch, ignore), spec, bucket)
            returned = sum(each.nbytes for each in call())
            yield f"{name}: round trip, ms", 1e3 * median(timed(call)[1] for _ in range(CALLS)), None
            yield f"{name}: MB that the ranks read and return", (RANKS * sent + returned) / 1e6, None


def _caller(graph: Any, spec: protocol.GraphSpec, bucket: str) -> tuple[Callable[[], Any], int]:
    """A function that makes one call and returns all its outputs, and the bytes of that call's inputs."""
    if not hasattr(protocol, "GraphCall"):  # the peer, release 0.2
        inputs = spec.zeros(bucket)
        return lambda: graph(bucket, *inputs), sum(each.nbytes for each in inputs)
    call = spec.zero_call(bucket)
    return lambda: graph(call).result(), sum(each.nbytes for each in call.inputs)
