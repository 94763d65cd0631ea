"""Runs the chosen sections, each on a freshly opened model."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict

import torch

from qwen25_omni_neuron.backends.cpu.host import cpu_name, has_bfloat16
from qwen25_omni_neuron.diagnostics.bench.buckets import measure_buckets
from qwen25_omni_neuron.diagnostics.bench.decode import measure_decode
from qwen25_omni_neuron.diagnostics.bench.host import measure_host
from qwen25_omni_neuron.diagnostics.bench.plan import Bench, BenchPlan
from qwen25_omni_neuron.diagnostics.bench.reply import measure_reply
from qwen25_omni_neuron.diagnostics.bench.report import BenchReport
from qwen25_omni_neuron.diagnostics.bench.requests import measure_batch, measure_request
from qwen25_omni_neuron.diagnostics.bench.token2wav import measure_speech
from qwen25_omni_neuron.diagnostics.bench.turn import measure_turn
from qwen25_omni_neuron.diagnostics.bench.vocoder import measure_vocoder
from qwen25_omni_neuron.diagnostics.bench.voices import measure_voices
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.progress import Progress

# Each section's function and the components it needs. "request" is first, so the peak memory is its own.
MEASURES = {
    "request": (measure_request, ["thinker"]),
    "turn": (measure_turn, ["dit", "talker", "audio"]),
    "speech": (measure_speech, ["dit"]),
    "vocoder": (measure_vocoder, ["dit"]),
    "decode": (measure_decode, ["thinker"]),
    "batch": (measure_batch, ["thinker"]),
    "reply": (measure_reply, ["dit", "talker"]),
    "host": (measure_host, ["thinker"]),
    "buckets": (measure_buckets, ["thinker"]),
    "voices": (measure_voices, ["dit"]),
}
REPORTED_SETTINGS = ("backend", "place", "tensor_parallel_size", "max_num_seqs", "dtype", "speech_dtype")


def bench_model(open_model: Callable[[], Model], plan: BenchPlan, progress: Progress) -> BenchReport:
    """Runs the plan's sections, and notes those that the build lacks a component for."""
    bench = Bench(plan, open_model, progress)
    with closing(open_model()) as model:
        model.require(*(each for name in sorted(plan.named_sections) for each in MEASURES[name][1]))
    report = BenchReport(
        machine={
            "cpu": cpu_name(),
            "threads": torch.get_num_threads(),
            "has_bfloat16": has_bfloat16(),
            "gpu": torch.cuda.get_device_name() if model.settings.uses_gpu else None,
        },
        settings={
            "model": model.checkpoint.name,
            **{name: getattr(model.settings, name) for name in REPORTED_SETTINGS},
            "vocoder_dtype": model.settings.dtype_name("vocoder"),
            **asdict(plan),
        },
    )
    for name, (measure, components) in MEASURES.items():
        if name not in plan.sections(model.settings):
            continue
        if missing := [each for each in components if each not in model.settings.components]:
            report.notes.append(f"The {name} section is left out, because this build has no {missing[0]}.")
        else:
            measure(bench, report)
    return report
