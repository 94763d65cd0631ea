"""Times Token2Wav, and its DiT and vocoder alone. Both sides get the same codes, voice and noise."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qwen25_omni_neuron.backends.cpu.host import has_bfloat16
from qwen25_omni_neuron.checkpoint.config import DitConfig
from qwen25_omni_neuron.checkpoint.voices import Voice
from qwen25_omni_neuron.components.buckets import CODES_A_SECOND
from qwen25_omni_neuron.components.calls import complete
from qwen25_omni_neuron.components.dit import solver
from qwen25_omni_neuron.components.settings import Settings
from qwen25_omni_neuron.diagnostics.bench.machine import matmul_rate, timed
from qwen25_omni_neuron.diagnostics.bench.plan import EVALUATIONS, Bench, BenchPlan, device_of
from qwen25_omni_neuron.diagnostics.bench.report import BenchReport, Row
from qwen25_omni_neuron.diagnostics.reference import (
    load_reference,
    reference_mel,
    seeded,
    snr_db,
    why_no_reference,
)
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.errors import EngineError

# Targets by precision, which only the JSON report shows. `snr` is in dB, `dit` is a share of the CPU's
# matmul rate, and the rest are speed-ups over transformers in float32 on a CPU.
TARGETS = {
    "float32": {"high": 3.2, "snr": 60.0, "fast": 9.0, "dit": 0.85, "vocoder": 2.5},
    "bfloat16": {"high": 9.0, "fast": 25.0, "dit": 0.85, "vocoder": 4.0},
}

WARM_UP_FRAMES = 128


@dataclass(frozen=True)
class Timing:
    """The seconds that the DiT and the vocoder took for one speech, and its waveform."""

    dit_seconds: float
    vocoder_seconds: float
    waveform: Tensor | None = None  # None where the DiT's time is scaled from a few evaluations

    @property
    def seconds(self) -> float:
        """The time of both together."""
        return self.dit_seconds + self.vocoder_seconds


def measure_speech(bench: Bench, report: BenchReport) -> None:
    """Adds the rows for Token2Wav at each quality, and for its DiT and its vocoder alone."""
    plan, theirs = bench.plan, None
    bench.progress.say("Timing Token2Wav ...")
    with bench.model() as model:
        ours = our_timings(model, plan.codes, plan.evaluations)
    if plan.against_transformers and (reason := why_no_reference("dit")):
        report.notes.append(f"Token2Wav has no baseline: {reason}.")
    elif plan.against_transformers:
        bench.progress.say("Timing Token2Wav in transformers, which takes minutes at the real size ...")
        theirs = their_timing(model, plan.codes, plan.evaluations)
    report.notes += _notes(plan, theirs)
    targets = _targets(model.settings, report)
    share = _dit_share(model, plan, ours["high"], report)
    report.rows += [
        *(_whole_row(quality, timing, theirs, targets) for quality, timing in ours.items()),
        Row(
            work="DiT alone",
            seconds=ours["high"].dit_seconds,
            baseline_seconds=theirs.dit_seconds if theirs else None,
            share=share,
            share_target=targets.get("dit") if share else None,
        ),
        Row(
            work="BigVGAN alone",
            seconds=ours["high"].vocoder_seconds,
            baseline_seconds=theirs.vocoder_seconds if theirs else None,
            ratio_target=targets.get("vocoder"),
        ),
    ]


def _targets(settings: Settings, report: BenchReport) -> dict[str, float]:
    """The targets for this build. Token2Wav as a whole has none if its two parts differ in precision."""
    if settings.vocoder_on_gpu:
        return {}
    dit, vocoder = map(settings.dtype_name, ("dit", "vocoder"))
    if dit == vocoder:
        return TARGETS[dit]
    report.notes.append("The vocoder runs in float32, which is faster on a CPU without AMX.")
    targets = {"vocoder": TARGETS[vocoder]["vocoder"]}
    if has_bfloat16():
        targets["dit"] = TARGETS[dit]["dit"]
    elif settings.backend_of("dit") == "cpu":
        report.notes.append("This CPU lacks bfloat16 instructions, so bfloat16 is emulated and slow.")
    return targets


def _snr_db(actual: Tensor | None, expected: Tensor | None) -> float | None:
    if actual is None or expected is None:
        return None
    if not actual.isfinite().all():
        raise EngineError("The speech is not finite. Run `qwen25-omni verify` to find the faulty component.")
    return snr_db(actual, expected)


def dit_flops(config: DitConfig, frames: int) -> int:
    """Counts the FLOPs that one evaluation needs, for both guidance halves, without padding."""
    inner = config.num_attention_heads * config.head_dim
    weights = config.hidden_size * (4 * inner + 2 * config.ff_mult * config.hidden_size)
    blocks = [min(config.block_size, frames - start) for start in range(0, frames, config.block_size)]
    within = sum(size * size for size in blocks)
    across = config.block_size * sum(blocks[1:])
    looks = len(config.look_ahead_layers) + len(config.look_backward_layers)
    pairs = config.num_hidden_layers * within + looks * across
    return 2 * (2 * frames * config.num_hidden_layers * weights + 4 * pairs * inner)


def _whole_row(quality: str, ours: Timing, theirs: Timing | None, targets: dict[str, float]) -> Row:
    return Row(
        work=f"Token2Wav, {quality}",
        seconds=ours.seconds,
        baseline_seconds=theirs.seconds if theirs else None,
        ratio_target=targets.get(quality),
        snr_db=_snr_db(ours.waveform, theirs.waveform) if theirs else None,
        snr_target=targets.get("snr") if quality == "high" else None,
    )


def _dit_share(model: Model, plan: BenchPlan, ours: Timing, report: BenchReport) -> float | None:
    if model.settings.backend_of("dit") != "cpu":
        return None
    config = model.weights.config_of("dit")
    rate = report.machine["matmul_flops_a_second"] = matmul_rate(model.settings.dtype_of("dit"))
    report.notes.append(
        f"The DiT's useful FLOPs are set against this CPU's best matmul rate, {rate / 1e9:.0f} GFLOP/s."
    )
    return EVALUATIONS["high"] * dit_flops(config, plan.codes * config.repeats) / ours.dit_seconds / rate


def _notes(plan: BenchPlan, theirs: Timing | None) -> list[str]:
    notes = [f"Token2Wav turned random codes into {plan.codes / CODES_A_SECOND:.2f} s of speech."]
    if theirs:
        notes.append("Its baseline at both qualities is transformers in float32, with 36 evaluations.")
    if plan.evaluations:
        notes.append(
            f"The DiT's times are scaled to 36 and 9 evaluations from {plan.evaluations}, so there is no SNR."
        )
    return notes


def our_timings(model: Model, count: int, evaluations: int | None) -> dict[str, Timing]:
    """Times our Token2Wav on `count` codes, for each `speech_quality`."""
    if evaluations:
        mel, each = time_evaluations(model, count, evaluations)
        _, vocoder_seconds = time_vocoder(model, mel)
        return {quality: Timing(each * needed, vocoder_seconds) for quality, needed in EVALUATIONS.items()}
    _our_mel(model, count, _evaluations(1))  # warms up
    timings = {}
    for quality in EVALUATIONS:
        mel, dit_seconds = timed(partial(_our_mel, model, count, solver.SOLVERS[quality]))
        waveform, vocoder_seconds = time_vocoder(model, mel)
        timings[quality] = Timing(dit_seconds, vocoder_seconds, waveform)
    return timings


def time_evaluations(model: Model, count: int, evaluations: int) -> tuple[Tensor, float]:
    """Returns noise in the shape of a mel, and the seconds of one DiT evaluation on `count` codes."""
    _our_mel(model, count, _evaluations(1))  # warms up
    noise, seconds = timed(partial(_our_mel, model, count, _evaluations(evaluations)))
    return noise, seconds / evaluations


def time_vocoder(model: Model, mel: Tensor) -> tuple[Tensor, float]:
    """Returns our vocoder's waveform for `mel`, and the seconds that it took."""
    return _warm_and_time(lambda frames: complete(model.runner("vocoder").waveform(frames)), mel)


@torch.no_grad()
def their_timing(model: Model, count: int, evaluations: int | None) -> Timing:
    """Times transformers' Token2Wav on the same codes, in float32."""
    device = device_of(model.settings, "dit")
    with load_reference(model.weights.source("dit"), "dit", device) as dit:
        mel, dit_seconds = _their_mel(dit, *_inputs(model, count), evaluations)
    with load_reference(model.weights.source("vocoder"), "vocoder", device) as bigvgan:
        waveform, vocoder_seconds = _warm_and_time(
            lambda frames: bigvgan(frames.T[None]).flatten().cpu(), mel
        )
    return Timing(dit_seconds, vocoder_seconds, None if evaluations else waveform)


def _their_mel(dit: Any, codes: Tensor, voice: Voice, evaluations: int | None) -> tuple[Tensor, float]:
    noise = torch.randn(len(codes) * dit.repeats, dit.mel_dim, generator=seeded(0)).to(dit.device)
    speaker = voice.embedding[:, None].repeat(1, len(noise), 1)
    inputs = noise[None], voice.reference_mel, speaker, codes[None], torch.tensor(0.5)
    evaluate = partial(dit, *(each.to(dit.device) for each in inputs))
    evaluate()
    if evaluations:
        return noise, sum(timed(evaluate)[1] for _ in range(evaluations)) / evaluations * EVALUATIONS["high"]
    return timed(partial(reference_mel, dit, codes[None], voice))


@torch.no_grad()
def _our_mel(model: Model, count: int, solve: solver.Solver) -> Tensor:
    codes, voice = _inputs(model, count)
    return complete(model.runner("dit").mel(codes.tolist(), voice, seeded(0), solve))


def _evaluations(count: int) -> solver.Solver:
    """Stands in for a solver: makes this many evaluations, and leaves the state unchanged."""
    return tuple(solver.SolverStep((index % solver.TIMES,), torch.zeros(1, 1)) for index in range(count))


def _warm_and_time(vocode: Callable[[Tensor], Tensor], mel: Tensor) -> tuple[Tensor, float]:
    vocode(mel[:WARM_UP_FRAMES])
    return timed(partial(vocode, mel))


def _inputs(model: Model, count: int) -> tuple[Tensor, Voice]:
    codes = torch.randint(model.weights.config_of("dit").num_codes, (count,), generator=seeded(0))
    return codes, next(iter(model.weights.voices.values()))
