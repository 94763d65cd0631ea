"""Projects spoken replies: alone, under load, and as a turn of a conversation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from qwen25_omni_neuron.diagnostics import turn_taking
from qwen25_omni_neuron.diagnostics.lower.projection import voices
from qwen25_omni_neuron.diagnostics.lower.projection.blank_model import SPEAKING, BlankModel
from qwen25_omni_neuron.diagnostics.lower.projection.costs import Range
from qwen25_omni_neuron.diagnostics.lower.projection.graphs import GraphName, GraphSummary
from qwen25_omni_neuron.diagnostics.lower.projection.recording import SPEECH_SECONDS, ReplyTrace, record
from qwen25_omni_neuron.diagnostics.lower.projection.simulation import Machine, SimulatedPlayback, Simulation
from qwen25_omni_neuron.engine.options import OPTIONS

REPLY_TOKENS = (30, 100)


@dataclass(frozen=True)
class Figure:
    """A projected total, with each stage's own part. Stages overlap, so the parts can sum to more."""

    total: Range
    stages: dict[str, Range]


@dataclass(frozen=True)
class Load:
    """How many streams a chip carries."""

    voices: Range  # at full load, where new ones wait
    speech_seconds_a_second: Range  # the same, before it is rounded down
    silence_seconds: Range  # the largest sum of gaps among those voices, for an unbuffered player
    bound_by: tuple[str, ...]  # at best and at worst: "chip", "host" or "slots"
    prompt_voices: Range  # the most voices that each start about as soon as a lone voice


@dataclass(frozen=True)
class SpeechProjection:
    """One kind of spoken reply. The times are for a reply that has the chip to itself."""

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
    voice_to_voice_seconds: Range  # when that is sent, with server_vad at its defaults
    semantic_vad_seconds: Range  # the same with semantic_vad, after a finished sentence

    def cells(self) -> dict[str, str]:
        """Its column of the table, by each row's label."""
        return {
            "voice to voice with semantic_vad, ms": self.semantic_vad_seconds.shown(1e3),
            "with server_vad": self.voice_to_voice_seconds.shown(1e3),
            "reply ready, ms": self.ready_seconds.total.shown(1e3),
            **{f"  {name}": each.shown(1e3) for name, each in self.ready_seconds.stages.items()},
        }


def turn_rows(turn: TurnProjection, video_turn: TurnProjection | None) -> list[list[str]]:
    """The table of spoken turns."""
    columns = {f"{turn_taking.CLIP_SECONDS} s": turn.cells()}
    if video_turn:
        columns[f"{turn_taking.VIDEO_SECONDS} s, camera on"] = video_turn.cells()
    rows = ([label, *(cells[label] for cells in columns.values())] for label in turn.cells())
    return [["A spoken turn, answered live", *columns], *rows]


def project_speech(
    model: BlankModel, graphs: Mapping[GraphName, GraphSummary], ends: Sequence[Machine]
) -> list[SpeechProjection]:
    """Projects each length of reply streamed, and the shortest whole, at each quality."""
    kinds = [*((tokens, True) for tokens in REPLY_TOKENS), (REPLY_TOKENS[0], False)]
    recordings = [
        record(model, quality, tokens, streamed)
        for tokens, streamed in kinds
        for quality in OPTIONS["speech_quality"].choices
    ]
    return [
        replace(project_alone(each, graphs, ends), load=_project_load(each, ends) if each.streamed else None)
        for each in recordings
    ]


def project_alone(
    recording: ReplyTrace, graphs: Mapping[GraphName, GraphSummary], ends: Sequence[Machine]
) -> SpeechProjection:
    """Projects a reply that has the chip to itself."""
    playbacks = [Simulation(machine).play([(0, recording)])[0] for machine in ends]
    stages = [name for name, trace in recording.stages.items() if trace.calls]
    called = {name: recording.stages[name].buckets for name in SPEAKING}

    def span(read: Callable[[SimulatedPlayback], float]) -> Range:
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


def project_turn(recording: ReplyTrace, ends: Sequence[Machine], inputs: Range) -> TurnProjection:
    """Projects the reply to a spoken turn, on a chip that has nothing else to do.

    `inputs` is the host's time for its prompt.
    """
    playbacks = [Simulation(machine).play([(0, recording)])[0] for machine in ends]
    first_audio = [before + each.first_audio for before, each in zip(inputs, playbacks, strict=True)]
    stages = {
        "silence": Range(turn_taking.START_SECONDS, turn_taking.START_SECONDS),
        "inputs": inputs,
        **{name: Range(*(each.before_audio[name] for each in playbacks)) for name in recording.stages},
    }
    return TurnProjection(
        Figure(Range(*map(turn_taking.ready_seconds, first_audio)), stages),
        Range(*map(turn_taking.voice_to_voice_seconds, first_audio)),
        Range(
            *(turn_taking.voice_to_voice_seconds(each, turn_taking.FINISHED_SECONDS) for each in first_audio)
        ),
    )


def _project_load(recording: ReplyTrace, ends: Sequence[Machine]) -> Load:
    loads = [(machine, voices.full_load(machine, recording)) for machine in ends]
    return Load(
        voices=Range(*(int(load.voices) for _, load in loads)),
        speech_seconds_a_second=Range(*(load.voices for _, load in loads)),
        silence_seconds=Range(*(load.silence for _, load in loads)),
        bound_by=tuple(voices.bottleneck(machine, recording, load) for machine, load in loads),
        prompt_voices=Range(*(voices.prompt_voices(end, recording, int(load.voices)) for end, load in loads)),
    )


def speech_rows(speech: Sequence[SpeechProjection]) -> Iterator[list[str]]:
    """A table for each kind of reply, with a column for each quality. An empty row comes before each."""
    for kind in dict.fromkeys((each.reply_tokens, each.streamed) for each in speech):
        columns = [list(_cells(each)) for each in speech if (each.reply_tokens, each.streamed) == kind]
        yield [""] * (1 + len(columns))
        yield from ([row[0][0], *(cell for _, cell in row)] for row in zip(*columns, strict=True))


def _cells(speech: SpeechProjection) -> Iterator[tuple[str, str]]:
    """One column of a table, with the label of each cell."""
    factor, first = speech.real_time_factor, speech.first_audio_seconds
    yield f"{'Streamed' if speech.streamed else 'Whole'}, {speech.reply_tokens} tokens", speech.quality
    if load := speech.load:
        yield "voices at full load", load.voices.shown()
        yield "their worst gaps, ms", load.silence_seconds.shown(1e3)
        yield "they are bound by", "-".join(dict.fromkeys(load.bound_by))
        yield f"voices that wait under {voices.EXTRA_WAIT_SECONDS:g} s", load.prompt_voices.shown()
        yield "a lone voice's gaps, ms", speech.silence_seconds.shown(1e3)
        yield "first audio, ms", first.total.shown(1e3)
    in_detail = speech.streamed and speech.reply_tokens == REPLY_TOKENS[0]
    yield from ((f"  {name}", each.shown(1e3)) for name, each in first.stages.items() if in_detail)
    yield "real-time factor", factor.total.shown(digits=2)
    if in_detail:
        yield from ((f"  {name}", each.shown(digits=2)) for name, each in factor.stages.items())
        yield "graph calls", str(speech.graph_calls)
        yield "the DiT's collectives", str(speech.collectives["dit"])
