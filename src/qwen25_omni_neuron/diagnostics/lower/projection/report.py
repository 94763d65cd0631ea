"""Projects a build's calls and its spoken replies, and prints that as JSON or as tables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.components.settings import Settings
from qwen25_omni_neuron.diagnostics import turn_taking
from qwen25_omni_neuron.diagnostics.lower.projection import costs, voices
from qwen25_omni_neuron.diagnostics.lower.projection.blank_model import SPEAKING, BlankModel
from qwen25_omni_neuron.diagnostics.lower.projection.costs import CORES, Range, call_seconds
from qwen25_omni_neuron.diagnostics.lower.projection.graphs import GraphName, GraphSummary
from qwen25_omni_neuron.diagnostics.lower.projection.recording import (
    PROMPT_TOKENS,
    SPEECH_SECONDS,
    Recording,
    record,
    record_turn,
)
from qwen25_omni_neuron.diagnostics.lower.projection.simulation import Machine, Playback, Simulation
from qwen25_omni_neuron.diagnostics.table import table
from qwen25_omni_neuron.engine.options import OPTIONS

REPLY_TOKENS = (30, 100)
CONTEXT = PROMPT_TOKENS + max(REPLY_TOKENS) + 1
TURN_CONTEXT = 256  # holds an earlier exchange, a spoken follow-up and its reply
NEEDS = (
    f"It needs TP={CORES}, the Thinker, Talker and DiT on the device, and a context of at least {CONTEXT} "
    "tokens."
)


@dataclass(frozen=True)
class Figure:
    """A projected figure, with each stage's own part. Where stages overlap, it is less than their sum."""

    total: Range
    stages: dict[str, Range]


@dataclass(frozen=True)
class Load:
    """How many streams a chip carries."""

    voices: Range  # at full load, where new ones wait
    silence_seconds: Range  # the most that any of those has, for a player with no buffer
    bound_by: tuple[str, ...]  # at best and at worst: "chip", "host" or "slots"
    prompt_voices: Range  # of which none waits much longer than a lone voice


@dataclass(frozen=True)
class SpeechProjection:
    """One kind of spoken reply. The times are of one that has the chip to itself."""

    quality: str
    streamed: bool
    reply_tokens: int
    graph_calls: int
    collectives: dict[str, int]  # of each component
    real_time_factor: Figure
    first_audio_seconds: Figure
    silence_seconds: Range  # the sum of the gaps, for a player with no buffer
    gapless_start_seconds: Range  # the first audio, and a buffer as long as those gaps
    load: Load | None = None  # for a stream


@dataclass(frozen=True)
class TurnProjection:
    """The `live` reply to a spoken follow-up. Its times count from the end of the user's speech."""

    ready_seconds: Figure  # when its first audio is made
    voice_to_voice_seconds: Range  # when that is sent, with the default silence_duration_ms

    def _rows(self) -> list[list[str]]:
        return [
            [f"A spoken turn of {turn_taking.CLIP_SECONDS} s", "live"],
            ["voice to voice, ms", _span(self.voice_to_voice_seconds, 1e3)],
            ["reply ready, ms", _span(self.ready_seconds.total, 1e3)],
            *([f"  {name}", _span(each, 1e3)] for name, each in self.ready_seconds.stages.items()),
        ]


@dataclass(frozen=True)
class Projection:
    """The projected time of each graph call, and of each kind of spoken reply."""

    settings: Settings
    calls: dict[GraphName, Range]  # in seconds
    speech: list[SpeechProjection]
    turn: TurnProjection | None = None

    def as_json(self) -> dict[str, Any]:
        """The `projection` object of `lower --json`."""
        return {
            "assumptions": {
                "prompt_tokens": PROMPT_TOKENS,
                "reply_tokens": REPLY_TOKENS[0],
                "speech_seconds": SPEECH_SECONDS,
                "slowdown": costs.SLOWDOWN,
                "host_bytes_a_second": costs.HOST_BYTES_A_SECOND,
                "host_cores": costs.HOST_CORES,
                "vocoder_core_seconds": costs.VOCODER_CORE_SECONDS[self.settings.speech_dtype],
                "vocoder_serial_share": costs.VOCODER_SERIAL_SHARE,
                "extra_wait_seconds": voices.EXTRA_WAIT_SECONDS,
                "turn_seconds": turn_taking.CLIP_SECONDS,
                "turn_input_seconds": costs.TURN_INPUT_SECONDS,
            },
            "calls": [
                {"component": component, "bucket": bucket, "seconds": seconds}
                for (component, bucket), seconds in self.calls.items()
            ],
            "speech": [asdict(each) for each in self.speech],
            "turn": asdict(self.turn) if self.turn else None,
        }

    def __str__(self) -> str:
        if not self.speech:
            return f"No projection of speech. {NEEDS}"
        rows: list[Sequence[str]] = []
        for tokens, streamed in dict.fromkeys((each.reply_tokens, each.streamed) for each in self.speech):
            alike = [each for each in self.speech if (each.reply_tokens, each.streamed) == (tokens, streamed)]
            columns = [list(_cells(each)) for each in alike]
            rows.append([""] * (1 + len(columns)))
            rows += [[row[0][0], *(cell for _, cell in row)] for row in zip(*columns, strict=True)]
        turn = f"{table(self.turn._rows(), str.rjust)}\n\n" if self.turn else ""
        return (
            f"Projection, not a measurement: {SPEECH_SECONDS} s of {self.settings.speech_dtype} speech on "
            f"one trn2 chip, with {self.settings.max_num_seqs} slots.\n{table(rows, str.rjust)}\n\n{turn}"
            "Ranges run from best to worst. An indented row is one stage's own time."
        )


def project(graphs: Mapping[GraphName, GraphSummary], config: ModelConfig, settings: Settings) -> Projection:
    """Projects a build from its graphs. One that the method does not cover gets no figures."""
    calls = graph_seconds(graphs, settings)
    speaks = set(SPEAKING) <= {component for component, _ in calls}
    if not speaks or settings.tensor_parallel_size != CORES or settings.max_model_len < CONTEXT:
        return Projection(settings, calls, [])
    model, ends = BlankModel(graphs, config, settings), machines(calls, settings)
    kinds = [*((tokens, True) for tokens in REPLY_TOKENS), (REPLY_TOKENS[0], False)]
    recordings = [
        record(model, quality, tokens, streamed)
        for tokens, streamed in kinds
        for quality in OPTIONS["speech_quality"].choices
    ]
    speech = [
        replace(project_alone(each, graphs, ends), load=_project_load(each, ends) if each.streamed else None)
        for each in recordings
    ]
    hears = any(component == "audio" for component, _ in calls) and settings.max_model_len >= TURN_CONTEXT
    turn = project_turn(record_turn(model, REPLY_TOKENS[0]), ends) if hears else None
    return Projection(settings, calls, speech, turn)


def graph_seconds(graphs: Mapping[GraphName, GraphSummary], settings: Settings) -> dict[GraphName, Range]:
    """Projects a call of each graph, on one chip. No timing tells what collectives between chips cost."""
    on_one_chip = settings.tensor_parallel_size <= CORES
    return {name: call_seconds(graph.work) for name, graph in graphs.items() if on_one_chip}


def machines(calls: Mapping[GraphName, Range], settings: Settings) -> list[Machine]:
    """The machine with every best value, and the one with every worst."""
    return [
        Machine(
            settings,
            {name: seconds[end] for name, seconds in calls.items()},
            int(costs.HOST_CORES[end]),
            costs.VOCODER_CORE_SECONDS[settings.speech_dtype][end],
            costs.VOCODER_SERIAL_SHARE[end],
        )
        for end in (0, 1)
    ]


def project_alone(
    recording: Recording, graphs: Mapping[GraphName, GraphSummary], ends: Sequence[Machine]
) -> SpeechProjection:
    """Projects a reply that has the chip to itself."""
    playbacks = [Simulation(machine).play([(0, recording)])[0] for machine in ends]
    stages = [name for name, script in recording.scripts.items() if script.calls]
    called = {name: recording.scripts[name].buckets for name in SPEAKING}

    def span(read: Callable[[Playback], float]) -> Range:
        return Range(*map(read, playbacks))

    def by_stage(times: list[dict[str, float]], unit: float = 1) -> dict[str, Range]:
        return {name: Range(*(each[name] / unit for each in times)) for name in stages}

    return SpeechProjection(
        recording.quality,
        recording.streamed,
        recording.reply_tokens,
        graph_calls=sum(map(len, called.values())),
        collectives={
            name: sum(graphs[name, bucket].work.collectives for bucket in buckets)
            for name, buckets in called.items()
        },
        real_time_factor=Figure(
            span(lambda each: each.end / SPEECH_SECONDS),
            by_stage([each.busy for each in playbacks], SPEECH_SECONDS),
        ),
        first_audio_seconds=Figure(
            span(lambda each: each.first_audio), by_stage([each.before_audio for each in playbacks])
        ),
        silence_seconds=span(lambda each: each.silence),
        gapless_start_seconds=span(lambda each: each.first_audio + each.silence),
    )


def project_turn(recording: Recording, ends: Sequence[Machine]) -> TurnProjection:
    """Projects the reply to a spoken turn, on a chip that has nothing else to do."""
    playbacks = [Simulation(machine).play([(0, recording)])[0] for machine in ends]
    inputs = costs.TURN_INPUT_SECONDS
    first_audio = [before + each.first_audio for before, each in zip(inputs, playbacks, strict=True)]
    stages = {
        "silence": Range(turn_taking.START_SECONDS, turn_taking.START_SECONDS),
        "inputs": inputs,
        **{name: Range(*(each.before_audio[name] for each in playbacks)) for name in recording.scripts},
    }
    return TurnProjection(
        Figure(Range(*map(turn_taking.ready_seconds, first_audio)), stages),
        Range(*map(turn_taking.voice_to_voice_seconds, first_audio)),
    )


def _project_load(recording: Recording, ends: Sequence[Machine]) -> Load:
    loads = [(machine, voices.full_load(machine, recording)) for machine in ends]
    return Load(
        voices=Range(*(int(load.voices) for _, load in loads)),
        silence_seconds=Range(*(load.silence for _, load in loads)),
        bound_by=tuple(voices.bottleneck(machine, recording, load) for machine, load in loads),
        prompt_voices=Range(*(voices.prompt_voices(end, recording, int(load.voices)) for end, load in loads)),
    )


def _span(values: Range, scale: float = 1, digits: int = 0) -> str:
    return "-".join(dict.fromkeys(f"{value * scale:.{digits}f}" for value in values))


def _cells(speech: SpeechProjection) -> Iterator[tuple[str, str]]:
    """One column of a table, with the label of each cell."""
    factor, first = speech.real_time_factor, speech.first_audio_seconds
    yield f"{'Streamed' if speech.streamed else 'Whole'}, {speech.reply_tokens} tokens", speech.quality
    if load := speech.load:
        yield "voices at full load", _span(load.voices)
        yield "their worst gaps, ms", _span(load.silence_seconds, 1e3)
        yield "they are bound by", "-".join(dict.fromkeys(load.bound_by))
        yield f"voices that wait under {voices.EXTRA_WAIT_SECONDS:g} s", _span(load.prompt_voices)
        yield "gapless start, ms", _span(speech.gapless_start_seconds, 1e3)
        yield "first audio, ms", _span(first.total, 1e3)
    in_detail = speech.streamed and speech.reply_tokens == REPLY_TOKENS[0]
    yield from ((f"  {name}", _span(each, 1e3)) for name, each in first.stages.items() if in_detail)
    yield "real-time factor", _span(factor.total, digits=2)
    if in_detail:
        yield from ((f"  {name}", _span(each, digits=2)) for name, each in factor.stages.items())
        yield "graph calls", str(speech.graph_calls)
        yield "the DiT's collectives", str(speech.collectives["dit"])
