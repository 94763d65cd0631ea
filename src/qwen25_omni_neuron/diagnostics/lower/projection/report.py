"""The projection of one build, as JSON and as a table."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.components.settings import Settings
from qwen25_omni_neuron.diagnostics.lower.projection import host, workload
from qwen25_omni_neuron.diagnostics.lower.projection.device import CORES, Range, Work, call_seconds
from qwen25_omni_neuron.diagnostics.lower.projection.speech import Figure, SpeechProjection, project_speech
from qwen25_omni_neuron.diagnostics.lower.projection.workload import GraphName

ASSUMPTIONS = {
    "prompt_tokens": workload.PROMPT_TOKENS,
    "reply_tokens": workload.REPLY_TOKENS,
    "speech_seconds": workload.SPEECH_SECONDS,
    "vocoder_core_seconds": host.VOCODER_CORE_SECONDS,
    "host_cores": host.HOST_CORES,
    "host_seconds_a_call": host.HOST_SECONDS_A_CALL,
}
NEEDS = (
    f"It needs TP={CORES}, the Thinker, Talker and DiT on the device, and a context of at least "
    f"{workload.PROMPT_TOKENS + workload.REPLY_TOKENS} tokens."
)


@dataclass(frozen=True)
class Projection:
    """Each range is (best, worst)."""

    calls: dict[GraphName, Range]  # seconds on the device
    speech: list[SpeechProjection]

    def as_json(self) -> dict[str, Any]:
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
        columns = [dict(_cells(each)) for each in self.speech]
        rows = (
            f"{label.split('/')[-1]:<28}" + "".join(f"{column[label]:>16}" for column in columns)
            for label in columns[0]
        )
        title = f"Projection, not a measurement: {workload.SPEECH_SECONDS} s of speech on one trn2 chip."
        return "\n".join(
            [title, *rows, "Ranges run from best to worst. * alone bars the target, even at best."]
        )


def project(works: Mapping[GraphName, Work], config: ModelConfig, settings: Settings) -> Projection:
    if settings.tensor_parallel_size != CORES:  # no timing tells what other degrees' collectives cost
        return Projection({}, [])
    calls = {name: call_seconds(work) for name, work in works.items()}
    speaks = {"thinker", "talker", "dit"} <= {component for component, _ in calls}
    if not speaks or settings.max_model_len < workload.PROMPT_TOKENS + workload.REPLY_TOKENS:
        return Projection(calls, [])
    speech = [
        project_speech(calls, settings.buckets, config.of("dit"), quality, streamed)
        for quality in workload.EVALUATIONS
        for streamed in (False, True)
    ]
    return Projection(calls, speech)


def span(values: Range, digits: int = 0, scale: float = 1) -> str:
    best, worst = (f"{value * scale:.{digits}f}" for value in values)
    return best if best == worst else f"{best}-{worst}"


def _cells(speech: SpeechProjection) -> Iterator[tuple[str, str]]:
    """One column. What precedes a slash in a label only keeps it unique."""
    yield "", f"{speech.quality}, {'streamed' if speech.streamed else 'whole'}"
    yield from _figure_cells("real-time factor", speech.real_time_factor, digits=2)
    for label, cell in _figure_cells("first audio, ms", speech.first_audio_seconds, scale=1e3):
        yield label, cell if speech.streamed else "-"
    yield "runs dry for, ms", span(speech.silence_seconds, scale=1e3) if speech.streamed else "-"


def _figure_cells(label: str, figure: Figure, digits: int = 0, scale: float = 1) -> Iterator[tuple[str, str]]:
    yield label, span(figure.total, digits, scale)
    for stage, values in figure.stages.items():
        yield f"{label}/  {stage}", "*" * (stage in figure.barred_by) + span(values, digits, scale)
    step, needs = figure.talker_step_seconds_needed, f"  for {figure.target * scale:g}:"
    yield f"{needs} Talker step, ms", span(step, 1, 1e3) if step.best else "no time left"
    yield f"{needs} host cores", str(math.ceil(round(figure.host_cores_needed, 6)))
