"""The rows for Token2Wav, and for its DiT and BigVGAN alone."""

import torch
from torch import Tensor

from qwen25_omni_neuron.backends.cpu.host import has_bfloat16
from qwen25_omni_neuron.diagnostics.bench.machine import matmul_rate
from qwen25_omni_neuron.diagnostics.bench.plan import CODES_A_SECOND, EVALUATIONS, Bench, Plan
from qwen25_omni_neuron.diagnostics.bench.report import Report, Row
from qwen25_omni_neuron.diagnostics.bench.token2wav import Timing, our_timings, their_timing
from qwen25_omni_neuron.diagnostics.bench.work import dit_flops
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.errors import EngineError

# By `speech_dtype`. All but `snr` and `dit` are ratios to transformers in float32.
TARGETS = {
    "float32": {"high": 3.2, "snr": 60.0, "fast": 9.0, "dit": 0.85, "vocoder": 2.5},
    "bfloat16": {"high": 9.0, "fast": 25.0, "dit": 0.85, "vocoder": 4.0},
}


def measure_speech(bench: Bench, report: Report) -> None:
    plan, theirs = bench.plan, None
    bench.progress.say("Timing Token2Wav ...")
    with bench.model() as model:
        ours = our_timings(model, plan.codes, plan.evaluations)
    if plan.against_transformers:
        bench.progress.say("Timing Token2Wav in transformers, which takes minutes at the real size ...")
        theirs = their_timing(model, plan.codes, plan.evaluations)
    report.notes += _notes(plan)
    targets = TARGETS[model.settings.speech_dtype]
    if model.settings.speech_dtype == "bfloat16" and not has_bfloat16():
        targets = {}
        report.notes.append("This CPU lacks bfloat16 instructions, so Token2Wav's targets do not apply.")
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


def snr_db(actual: Tensor | None, expected: Tensor | None) -> float | None:
    if actual is None or expected is None:
        return None
    if not actual.isfinite().all():
        raise EngineError("The speech is not finite. Run `qwen25-omni verify` to find the faulty component.")
    powers = torch.stack([expected, actual - expected]).double().square().sum(1)
    signal, noise = powers.clamp(min=1e-30).log10()  # JSON has no infinity
    return float(10 * (signal - noise))


def _whole_row(quality: str, ours: Timing, theirs: Timing | None, targets: dict[str, float]) -> Row:
    return Row(
        work=f"Token2Wav, {quality}",
        seconds=ours.seconds,
        baseline_seconds=theirs.seconds if theirs else None,
        ratio_target=targets.get(quality),
        snr_db=snr_db(ours.waveform, theirs.waveform) if theirs else None,
        snr_target=targets.get("snr") if quality == "high" else None,
    )


def _dit_share(model: Model, plan: Plan, ours: Timing, report: Report) -> float | None:
    if model.settings.backend_of("dit") != "cpu":
        return None
    config = model.source("dit").config.of("dit")
    rate = report.machine["matmul_flops_a_second"] = matmul_rate(model.settings.dtype_of("dit"))
    report.notes.append(
        f"The DiT's share is its useful FLOPs over this CPU's best matmul rate, {rate / 1e9:.0f} GFLOP/s."
    )
    return EVALUATIONS["high"] * dit_flops(config, plan.codes * config.repeats) / ours.dit_seconds / rate


def _notes(plan: Plan) -> list[str]:
    notes = [f"Token2Wav turned random codes into {plan.codes / CODES_A_SECOND:.2f} s of speech."]
    if plan.against_transformers:
        notes.append("Its baseline at both qualities is transformers in float32, with 36 evaluations.")
    if plan.evaluations:
        notes.append(
            f"The DiT's times are scaled to 36 and 9 evaluations from {plan.evaluations}, so there is no SNR."
        )
    return notes
