"""Projects a build's calls and its replies, and prints that as JSON or as tables."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.components.settings import Settings
from qwen25_omni_neuron.diagnostics import turn_taking
from qwen25_omni_neuron.diagnostics.lower.projection import costs, overheads, throughput, voices
from qwen25_omni_neuron.diagnostics.lower.projection.blank_model import SPEAKING, BlankModel
from qwen25_omni_neuron.diagnostics.lower.projection.costs import CORES
from qwen25_omni_neuron.diagnostics.lower.projection.graphs import GraphName, GraphSummary
from qwen25_omni_neuron.diagnostics.lower.projection.overheads import CallTime, call_time
from qwen25_omni_neuron.diagnostics.lower.projection.recording import (
    PROMPT_TOKENS,
    SPEECH_SECONDS,
    record_turn,
)
from qwen25_omni_neuron.diagnostics.lower.projection.simulation import Machine
from qwen25_omni_neuron.diagnostics.lower.projection.speech import (
    REPLY_TOKENS,
    SpeechProjection,
    TurnProjection,
    project_speech,
    project_turn,
    speech_rows,
    turn_rows,
)
from qwen25_omni_neuron.diagnostics.lower.projection.throughput import Throughput, project_throughput
from qwen25_omni_neuron.diagnostics.table import table

CONTEXT = PROMPT_TOKENS + max(REPLY_TOKENS) + 1
NOTHING = (
    f"No projection. It needs TP={CORES}, the Thinker on the device, and a context of at least {CONTEXT}."
)
NO_SPEECH = "No projection of speech. It needs the Talker and the DiT on the device."

Calls = dict[GraphName, tuple[CallTime, CallTime]]  # at best and at worst


@dataclass(frozen=True)
class Projection:
    """The projected time of each graph call, and of each kind of reply."""

    settings: Settings
    calls: Calls
    throughput: Throughput | None = None
    speech: list[SpeechProjection] = field(default_factory=list)
    turn: TurnProjection | None = None
    video_turn: TurnProjection | None = None

    def as_json(self) -> dict[str, Any]:
        """The `projection` object of `lower --json`."""
        return {
            "assumptions": {
                "prompt_tokens": PROMPT_TOKENS,
                "reply_tokens": REPLY_TOKENS[0],
                "speech_seconds": SPEECH_SECONDS,
                "slowdown": costs.SLOWDOWN,
                "host_bytes_a_second": overheads.UPLOAD_BYTES_A_SECOND,
                "host_cores": costs.HOST_CORES,
                "vocoder_core_seconds": costs.VOCODER_CORE_SECONDS[self.settings.speech_dtype],
                "vocoder_serial_share": costs.VOCODER_SERIAL_SHARE,
                "extra_wait_seconds": voices.EXTRA_WAIT_SECONDS,
                "turn_seconds": turn_taking.CLIP_SECONDS,
                "turn_input_seconds": costs.TURN_INPUT_SECONDS,
                "video_turn_seconds": turn_taking.VIDEO_SECONDS,
                "video_turn_input_seconds": costs.VIDEO_TURN_INPUT_SECONDS,
                "text_tokens": throughput.TEXT_TOKENS,
                "picture": throughput.PICTURE,
                "piece_seconds": throughput.PIECE_SECONDS,
                "media_prompt_tokens": throughput.MEDIA_PROMPT_TOKENS,
                "media_reply_tokens": throughput.MEDIA_REPLY_TOKENS,
                "requests_a_slot": throughput.REQUESTS_A_SLOT,
            },
            "calls": [
                {
                    "component": component,
                    "bucket": bucket,
                    "seconds": [each.seconds for each in ends],
                    "parts": {part: [getattr(each, part) for each in ends] for part in vars(ends[0])},
                }
                for (component, bucket), ends in self.calls.items()
            ],
            "throughput": asdict(self.throughput) if self.throughput else None,
            "speech": [asdict(each) for each in self.speech],
            "turn": asdict(self.turn) if self.turn else None,
            "video_turn": asdict(self.video_turn) if self.video_turn else None,
        }

    def __str__(self) -> str:
        if not self.throughput:
            return NOTHING
        settings = self.settings
        speech = f"{SPEECH_SECONDS} s of {settings.speech_dtype} speech:\n"
        parts = [
            f"Projection, not a measurement: one trn2 chip on {settings.backend}, with "
            f"{settings.max_num_seqs} slots. Ranges run from best to worst.",
            table(list(self.throughput.rows()), str.rjust),
            speech + table(list(speech_rows(self.speech)), str.rjust) if self.speech else NO_SPEECH,
            *([table(turn_rows(self.turn, self.video_turn), str.rjust)] if self.turn else []),
            *(["An indented row is one stage's own time."] if self.speech else []),
        ]
        return "\n\n".join(parts)


def project(graphs: Mapping[GraphName, GraphSummary], config: ModelConfig, settings: Settings) -> Projection:
    """Projects a build from its graphs. What the method does not cover gets no figures."""
    calls = call_times(graphs, settings)
    thinks = any(component == "thinker" for component, _ in calls)
    if not thinks or settings.tensor_parallel_size != CORES or settings.max_model_len < CONTEXT:
        return Projection(settings, calls)
    model, ends = BlankModel(graphs, config, settings), machines(calls, settings)
    text = project_throughput(model, ends)
    if not model.has(*SPEAKING):
        return Projection(settings, calls, text)

    def turn(with_camera: bool, inputs: costs.Range) -> TurnProjection | None:
        recording = record_turn(model, REPLY_TOKENS[0], with_camera)
        return project_turn(recording, ends, inputs) if recording else None

    turns = turn(False, costs.TURN_INPUT_SECONDS), turn(True, costs.VIDEO_TURN_INPUT_SECONDS)
    return Projection(settings, calls, text, project_speech(model, graphs, ends), *turns)


def call_times(graphs: Mapping[GraphName, GraphSummary], settings: Settings) -> Calls:
    """Projects a call of each graph. Beyond one chip it gives nothing, for lack of published timings."""
    return {
        name: (call_time(graph.work, graph.native, 0), call_time(graph.work, graph.native, 1))
        for name, graph in graphs.items()
        if settings.tensor_parallel_size <= CORES
    }


def machines(calls: Calls, settings: Settings) -> list[Machine]:
    """The machine with every best value, and the one with every worst."""
    return [
        Machine(
            settings,
            {name: ends[end] for name, ends in calls.items()},
            int(costs.HOST_CORES[end]),
            costs.VOCODER_CORE_SECONDS[settings.speech_dtype][end],
            costs.VOCODER_SERIAL_SHARE[end],
            overheads.ENGINE_ROW_SECONDS[end],
        )
        for end in (0, 1)
    ]
