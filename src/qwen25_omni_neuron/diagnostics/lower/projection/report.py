"""Projects a build's calls and one spoken reply, and prints that as JSON or as a table."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from qwen25_omni_neuron.checkpoint.config import DitConfig, ModelConfig
from qwen25_omni_neuron.components.buckets import Buckets
from qwen25_omni_neuron.components.settings import Settings
from qwen25_omni_neuron.diagnostics.lower.projection import costs, workload
from qwen25_omni_neuron.diagnostics.lower.projection.costs import CORES, Range, Work, call_seconds
from qwen25_omni_neuron.diagnostics.lower.projection.timeline import Timeline, play
from qwen25_omni_neuron.diagnostics.lower.projection.workload import SPEECH_SECONDS, GraphName
from qwen25_omni_neuron.diagnostics.table import table

TARGET_REAL_TIME_FACTOR = 0.15
TARGET_FIRST_AUDIO_SECONDS = 0.3

ASSUMPTIONS = {
    "prompt_tokens": workload.PROMPT_TOKENS,
    "reply_tokens": workload.REPLY_TOKENS,
    "speech_seconds": SPEECH_SECONDS,
    "vocoder_core_seconds": costs.VOCODER_CORE_SECONDS,
    "host_cores": costs.HOST_CORES,
    "host_seconds_a_call": costs.HOST_SECONDS_A_CALL,
}
NEEDS = (
    f"It needs TP={CORES}, the Thinker, Talker and DiT on the device, and a context of at least "
    f"{workload.PROMPT_TOKENS + workload.REPLY_TOKENS} tokens."
)


@dataclass(frozen=True)
class Figure:
    """A projected figure, with each stage's own part. Where stages overlap, it is less than their sum."""

    total: Range
    stages: dict[str, Range]
    # The rest is only in the JSON: what it would take to bring `total` down to `target`.
    target: float
    barred_by: list[str]  # stages that exceed it alone, even at best
    talker_step_seconds_needed: Range  # to fit in what the Thinker and the DiT leave; zero if they leave none
    host_cores_needed: float  # for the vocoder alone to meet it


@dataclass(frozen=True)
class SpeechProjection:
    """The projected speed of one spoken reply, at one `speech_quality`, streamed or returned whole."""

    quality: str
    streamed: bool
    real_time_factor: Figure
    first_audio_seconds: Figure
    silence_seconds: Range  # the sum of the gaps in playback


def _project_speech(
    calls: Mapping[GraphName, Range], buckets: Buckets, dit: DitConfig, quality: str, streamed: bool
) -> SpeechProjection:
    def timeline(end: int) -> Timeline:
        seconds = {name: each[end] + costs.HOST_SECONDS_A_CALL[end] for name, each in calls.items()}
        a_frame = costs.VOCODER_CORE_SECONDS / costs.HOST_CORES[end] / workload.FRAMES_A_SECOND
        return play(workload.stage_calls(seconds, buckets, dit, quality, streamed), a_frame)

    best, worst, codes = timeline(0), timeline(1), workload.FRAMES // dit.repeats
    busy = {
        name: Range(best.busy[name] / SPEECH_SECONDS, worst.busy[name] / SPEECH_SECONDS) for name in best.busy
    }
    total = Range(best.end / SPEECH_SECONDS, worst.end / SPEECH_SECONDS)
    factor = _figure(total, busy, TARGET_REAL_TIME_FACTOR, codes / SPEECH_SECONDS)
    awaited = {name: Range(best.before_audio[name], worst.before_audio[name]) for name in best.busy}
    first_codes = workload.pieces(dit, buckets.dit, streamed)[0].codes_wanted or codes
    total = Range(best.first_audio, worst.first_audio)
    first_audio = _figure(total, awaited, TARGET_FIRST_AUDIO_SECONDS, first_codes)
    return SpeechProjection(quality, streamed, factor, first_audio, Range(best.silence, worst.silence))


def _figure(total: Range, stages: dict[str, Range], target: float, codes: float) -> Figure:
    left = (target - thinker - dit for thinker, dit in zip(stages["thinker"], stages["dit"], strict=True))
    return Figure(
        total,
        stages,
        target,
        barred_by=[name for name, each in stages.items() if each.best > target],
        talker_step_seconds_needed=Range(*(max(0.0, each) / codes for each in left)),
        host_cores_needed=stages["vocoder"].best * costs.HOST_CORES.best / target,
    )


@dataclass(frozen=True)
class Projection:
    """The projected time of each graph call, and of a spoken reply in each mode."""

    calls: dict[GraphName, Range]  # seconds on the device
    speech: list[SpeechProjection]

    def as_json(self) -> dict[str, Any]:
        """The `projection` object of `lower --json`."""
        return {
            "assumptions": ASSUMPTIONS,
            "calls": [
                {"component": component, "bucket": bucket, "seconds": seconds}
                for (component, bucket), seconds in self.calls.items()
            ],
            "speech": [asdict(each) for each in self.speech],
        }

    def __str__(self) -> str:
        if not self.speech:
            return f"No projection of speech. {NEEDS}"
        title = f"Projection, not a measurement: {SPEECH_SECONDS} s of speech on one trn2 chip."
        labels = [label for label, _ in _cells(self.speech[0])]
        columns = [[cell for _, cell in _cells(each)] for each in self.speech]
        rows = table(list(zip(labels, *columns, strict=True)), str.rjust)
        return f"{title}\n{rows}\nRanges run from best to worst. An indented row is one stage's own time."


def project(works: Mapping[GraphName, Work], config: ModelConfig, settings: Settings) -> Projection:
    """Projects a build from the work of its graphs. One that the method does not cover gets no figures."""
    if settings.tensor_parallel_size != CORES:  # no timing tells what other degrees' collectives cost
        return Projection({}, [])
    calls = {name: call_seconds(work) for name, work in works.items()}
    speaks = {"thinker", "talker", "dit"} <= {component for component, _ in calls}
    if not speaks or settings.max_model_len < workload.PROMPT_TOKENS + workload.REPLY_TOKENS:
        return Projection(calls, [])
    speech = [
        _project_speech(calls, settings.buckets, config.of("dit"), quality, streamed)
        for quality in workload.EVALUATIONS
        for streamed in (False, True)
    ]
    return Projection(calls, speech)


def _cells(speech: SpeechProjection) -> Iterator[tuple[str, str]]:
    """One column of the table, with the label of each cell."""

    def span(values: Range, in_ms: bool) -> str:
        best, worst = (f"{value * 1e3:.0f}" if in_ms else f"{value:.2f}" for value in values)
        return "-" if in_ms and not speech.streamed else best if best == worst else f"{best}-{worst}"

    yield "", f"{speech.quality}, {'streamed' if speech.streamed else 'whole'}"
    factor, first = speech.real_time_factor, speech.first_audio_seconds
    for label, figure, in_ms in (("real-time factor", factor, False), ("first audio, ms", first, True)):
        yield label, span(figure.total, in_ms)
        yield from ((f"  {name}", span(each, in_ms)) for name, each in figure.stages.items())
    yield "gaps in playback, ms", span(speech.silence_seconds, in_ms=True)
