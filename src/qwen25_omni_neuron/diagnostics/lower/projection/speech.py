"""The projection of a spoken reply, and what stands between it and the targets."""

from collections.abc import Mapping
from dataclasses import dataclass

from qwen25_omni_neuron.checkpoint.config import DitConfig
from qwen25_omni_neuron.components.buckets import Buckets
from qwen25_omni_neuron.diagnostics.lower.projection import host
from qwen25_omni_neuron.diagnostics.lower.projection.device import Range
from qwen25_omni_neuron.diagnostics.lower.projection.timeline import Timeline, play
from qwen25_omni_neuron.diagnostics.lower.projection.workload import (
    FRAMES,
    FRAMES_A_SECOND,
    SPEECH_SECONDS,
    GraphName,
    pieces,
    stage_calls,
)

TARGET_REAL_TIME_FACTOR = 0.15
TARGET_FIRST_AUDIO_SECONDS = 0.3


@dataclass(frozen=True)
class Figure:
    """One measure, with each stage's own part. Stages that overlap make the total less than their sum."""

    total: Range
    stages: dict[str, Range]
    target: float
    barred_by: list[str]  # stages that exceed the target alone, even at best
    # The target takes at least both of these.
    talker_step_seconds_needed: (
        Range  # in the time that the Thinker and the DiT leave; zero if they leave none
    )
    host_cores_needed: float  # for the vocoder alone to meet it


@dataclass(frozen=True)
class SpeechProjection:
    quality: str
    streamed: bool
    real_time_factor: Figure
    first_audio_seconds: Figure
    silence_seconds: Range  # above zero, the stream runs dry


def project_speech(
    calls: Mapping[GraphName, Range], buckets: Buckets, dit: DitConfig, quality: str, streamed: bool
) -> SpeechProjection:
    def timeline(end: int) -> Timeline:
        seconds = {name: each[end] + host.HOST_SECONDS_A_CALL[end] for name, each in calls.items()}
        a_frame = host.VOCODER_CORE_SECONDS / host.HOST_CORES[end] / FRAMES_A_SECOND
        return play(stage_calls(seconds, buckets, dit, quality, streamed), a_frame)

    best, worst, codes = timeline(0), timeline(1), FRAMES // dit.repeats
    factor = _figure(
        Range(best.end / SPEECH_SECONDS, worst.end / SPEECH_SECONDS),
        {
            name: Range(best.busy[name] / SPEECH_SECONDS, worst.busy[name] / SPEECH_SECONDS)
            for name in best.busy
        },
        TARGET_REAL_TIME_FACTOR,
        codes / SPEECH_SECONDS,
    )
    first_audio = _figure(
        Range(best.first_audio, worst.first_audio),
        {name: Range(best.before_audio[name], worst.before_audio[name]) for name in best.busy},
        TARGET_FIRST_AUDIO_SECONDS,
        pieces(dit, buckets.dit, streamed)[0].codes_wanted or codes,
    )
    return SpeechProjection(quality, streamed, factor, first_audio, Range(best.silence, worst.silence))


def _figure(total: Range, stages: dict[str, Range], target: float, codes: float) -> Figure:
    left = (target - thinker - dit for thinker, dit in zip(stages["thinker"], stages["dit"], strict=True))
    return Figure(
        total,
        stages,
        target,
        barred_by=[name for name, each in stages.items() if each.best > target],
        talker_step_seconds_needed=Range(*(max(0.0, each) / codes for each in left)),
        host_cores_needed=stages["vocoder"].best * host.HOST_CORES.best / target,
    )
