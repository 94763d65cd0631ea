"""Times the vocoder's pool: two voices on two cores, against one voice on one."""

import queue
from contextlib import closing
from functools import partial
from statistics import median

import torch
from torch import Tensor

from qwen25_omni_neuron.components.calls import Call
from qwen25_omni_neuron.components.vocoder.runner import Vocoder
from qwen25_omni_neuron.diagnostics.bench.machine import timed
from qwen25_omni_neuron.diagnostics.bench.plan import Bench
from qwen25_omni_neuron.diagnostics.bench.report import BenchReport, Row
from qwen25_omni_neuron.diagnostics.reference import seeded
from qwen25_omni_neuron.engine.host_pool import HostPool, free_cores
from qwen25_omni_neuron.engine.scheduler import ReadyCall

MOST_FRAMES = 256
ROUNDS = 3
RATIO_TARGET = 1.8


def measure_vocoder(bench: Bench, report: BenchReport) -> None:
    """Adds a row for the pool's throughput, where the host has two cores."""
    if free_cores(drives_neuron=False) < 2:
        report.notes.append(
            "The vocoder section is left out. It needs two cores, and OMP_NUM_THREADS unset or above 1."
        )
        return
    with bench.model() as model:
        if model.settings.vocoder_on_gpu:
            report.notes.append("The vocoder section is left out, because the vocoder runs on the GPU.")
            return
        vocoder, config = model.runner("vocoder"), model.weights.config_of("dit")
        frames = min(MOST_FRAMES, bench.plan.codes * config.repeats)
        run = partial(_seconds_a_voice, vocoder, torch.randn(frames, config.mel_dim, generator=seeded(0)))
        bench.progress.say("Timing the vocoder on one core, then on two ...")
        run(2)  # warms up
        one, two = map(median, zip(*((run(1), run(2)) for _ in range(ROUNDS)), strict=True))
    report.rows.append(
        Row(work="Two vocoders against one", seconds=two, baseline_seconds=one, ratio_target=RATIO_TARGET)
    )
    report.notes.append(
        f"Each vocoder has a core of its own. Their row gives the time for a voice of {frames} mel frames."
    )


def _seconds_a_voice(vocoder: Vocoder, mel: Tensor, voices: int) -> float:
    calls = [ReadyCall(Call(vocoder, partial(vocoder.stream().preview, mel)), 0) for _ in range(voices)]
    done = queue.SimpleQueue[None]()
    with closing(HostPool(voices, partial(done.put, None))) as pool:

        def run_all() -> None:
            pool.assign(dict.fromkeys(calls, 1))
            for _ in calls:
                done.get()

        _, seconds = timed(run_all)
        for outcome in pool.finished():
            if isinstance(outcome.results, Exception):
                raise outcome.results
    return seconds / voices
