"""Times one decode step of the Thinker and of the Talker. Nothing is sampled, so neither can stop early."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from inspect import signature
from statistics import median
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from qwen25_omni_neuron.checkpoint.config import DecoderConfig, TalkerConfig
from qwen25_omni_neuron.components.decoder.costs import matrix_values
from qwen25_omni_neuron.components.decoder.runner import Run
from qwen25_omni_neuron.diagnostics.bench.machine import bandwidth_probe, timed
from qwen25_omni_neuron.diagnostics.bench.plan import Bench, device_of
from qwen25_omni_neuron.diagnostics.bench.report import BenchReport, Row
from qwen25_omni_neuron.diagnostics.reference import load_reference
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.layers.kv_cache import blocks_for

PROMPT = 32
WARM_UP_STEPS = 3
TIMED_STEPS = 16
LENGTH = PROMPT + WARM_UP_STEPS + TIMED_STEPS
RATIO_TARGET = 1.25
SHARE_TARGET = 0.85

# Feeds the rows from a start to an end, and returns the last one's logits.
Feed = Callable[[int, int], Tensor]


def measure_decode(bench: Bench, report: BenchReport) -> None:
    """Adds a row for the decode step of each language model in the build."""
    with closing(bench.open_model()) as model:
        settings = model.settings
    for name in ("thinker", "talker"):
        if name in settings.components:
            report.rows.append(_row(bench, name, report))
    sides = "with both sides in" if bench.plan.against_transformers else "in"
    report.notes.append(f"Decode is the median of {TIMED_STEPS} steps, {sides} {settings.dtype}.")


def _row(bench: Bench, name: str, report: BenchReport) -> Row:
    bench.progress.say(f"Timing the {name}'s decode ...")
    with bench.model() as model:
        on_cpu, theirs = model.settings.backend_of(name) == "cpu", None
        ours, bandwidth = _step_seconds(our_feed(model, name), bandwidth_probe() if on_cpu else None)
    if bandwidth:
        report.machine.setdefault("memory_bytes_a_second", bandwidth)
        report.notes.append(
            f"The {name}'s decode is set against the memory bandwidth between its steps, "
            f"{bandwidth / 1e9:.1f} GB/s."
        )
    device, dtype = device_of(model.settings, name), model.settings.dtype_of(name)
    if bench.plan.against_transformers:
        bench.progress.say(f"Timing the {name}'s decode in transformers ...")
        with load_reference(model.weights.source(name), name, device, dtype) as module:
            theirs, _ = _step_seconds(their_feed(model, name, module))
    read = decode_weights(model.weights.config_of(name)) * dtype.itemsize
    return Row(
        work=f"{name.capitalize()} decode",
        seconds=ours,
        baseline_seconds=theirs,
        ratio_target=RATIO_TARGET if device == "cpu" else None,
        share=read / ours / bandwidth if bandwidth else None,
        share_target=SHARE_TARGET if bandwidth else None,
    )


def decode_weights(config: DecoderConfig) -> int:
    """Counts the matrix entries that each decode step must read."""
    projection = config.embedding_size if isinstance(config, TalkerConfig) else 0
    return matrix_values(config) + config.hidden_size * projection


def our_feed(model: Model, name: str) -> Feed:
    """Returns a function that runs rows of a fixed input through our Thinker or Talker."""
    runner, (ids, states) = model.runner(name), _inputs(model, name)
    blocks = range(1, 1 + blocks_for(LENGTH))

    def feed(start: int, end: int) -> Tensor:
        while start < end:
            stop = start + (1 if end - start == 1 else runner.chunk_length(start, end - start))
            own = ids[start:stop]
            inputs = (runner.embed(own),) if states is None else (own.int(), states[start:stop])
            (output,) = runner.run([Run(blocks, start, inputs, torch.arange(start, stop).expand(3, -1))])
            start = stop
        return output.logits

    return feed


def their_feed(model: Model, name: str, module: Any) -> Feed:
    """Returns a function like `our_feed`'s for transformers' `module`, on its device."""
    cache, (ids, states) = DynamicCache(), _inputs(model, name, module.device)
    positions = torch.arange(LENGTH, device=module.device)
    # Renamed during version 5. Under the other name it would be accepted and ignored.
    keyword = "cache" if "cache" in signature(module.forward).parameters else "past_key_values"

    @torch.no_grad()
    def feed(start: int, end: int) -> Tensor:
        rows = module.get_input_embeddings()(ids[None, start:end])
        return module(
            inputs_embeds=rows if states is None else rows + states[start:end],
            position_ids=positions[start:end].expand(3, 1, -1),
            use_cache=True,
            **{keyword: cache},
        ).logits[0, -1]

    return feed


def _inputs(model: Model, name: str, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor | None]:
    """Token ids, and for the Talker the Thinker's states."""
    config, generator = model.weights.config_of(name), torch.Generator().manual_seed(0)
    ids = torch.randint(config.vocab_size, (LENGTH,), generator=generator).to(device)
    if name == "thinker":
        return ids, None
    states = torch.randn(LENGTH, config.embedding_size, generator=generator)
    return ids, states.to(device, model.settings.dtype_of(name))


def _step_seconds(feed: Feed, probe: Callable[[], float] | None = None) -> tuple[float, float]:
    """Returns the median seconds of a decode step, and the median result of `probe`.

    Steps and probes alternate, because a shared host's speed drifts.
    """
    feed(0, PROMPT)
    readings = [
        (timed(partial(feed, row, row + 1))[1], probe() if probe else 0) for row in range(PROMPT, LENGTH)
    ]
    seconds, probed = map(median, zip(*readings[WARM_UP_STEPS:], strict=True))
    return seconds, probed
