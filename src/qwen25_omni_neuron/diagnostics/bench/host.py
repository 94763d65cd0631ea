"""Times the host's work for a token and for a code, during which a device with no other call waits.

Requests run through the real engine, but each graph is replaced by the outputs of its first call.
"""

import queue
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

from qwen25_omni_neuron.backends.protocol import Graph, GraphCall, Outputs
from qwen25_omni_neuron.diagnostics.bench.plan import QUESTIONS, Bench, default_voice
from qwen25_omni_neuron.diagnostics.bench.report import BenchReport, HostTime
from qwen25_omni_neuron.engine import pipelines
from qwen25_omni_neuron.engine.core import Engine
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.outputs import Reply
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.errors import OmniError

SAMPLING: tuple[dict[str, float], ...] = (
    {"temperature": 1},
    {"temperature": 1, "top_p": 0.9},
    {"temperature": 1, "top_k": 50},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05},
    {"temperature": 2, "top_k": 100_000, "top_p": 0.99, "repetition_penalty": 1.05},
)
# Keys, numbers, choices and free text in turn, for longer than any reply here.
_FIELDS = {"id": {"type": "integer", "minimum": 0, "maximum": 999}, "kind": {"enum": ["duck", "goose"]}}
_RECORD = {
    "type": "object",
    "properties": {**_FIELDS, "note": {"type": "string", "maxLength": 100}},
    "required": [*_FIELDS, "note"],
}
SCHEMA = {"type": "array", "items": _RECORD, "minItems": 100}
TOKENS = 128
ROUNDS = 7


@dataclass
class StoredGraph:
    """A `Graph` that runs each bucket once, and from then on repeats those outputs."""

    graph: Graph
    outputs: dict[str, Outputs] = field(default_factory=dict)

    def __call__(self, call: GraphCall) -> Future[Outputs]:
        if call.bucket not in self.outputs:
            self.outputs[call.bucket] = self.graph(replace(call, rows=None)).result()
        (done := Future[Outputs]()).set_result(self.outputs[call.bucket])
        return done


def measure_host(bench: Bench, report: BenchReport) -> None:
    """Reports the host's time for a greedy token, sampled ones, one of JSON, and a code if it speaks."""
    cases: dict[str, dict[str, Any]] = {"Token, greedy": {}}
    for options in SAMPLING:
        cases["Token, " + " ".join(f"{name}={value}" for name, value in options.items())] = options
    response_format = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    cases["Token, temperature=1 with a JSON schema"] = {"temperature": 1, "response_format": response_format}
    with bench.model() as model, closing(Engine(model)) as engine:
        decoders = ["thinker"]
        if voice := default_voice(model):
            decoders.append("talker")
            limits = {"max_new_tokens": 2, "max_speech_tokens": bench.plan.codes + 1}
            cases["Speech code"] = {"voice": voice, **limits}
        for runner in map(model.runner, decoders):
            runner.graph = StoredGraph(runner.graph)
        bench.progress.say("Timing the host's work ...")
        # The cases take turns, so that a busy moment slows them alike. The first round stores the outputs.
        _, *rounds = [[_step_seconds(engine, **case) for case in cases.values()] for _ in range(ROUNDS + 1)]
    seconds = dict(zip(cases, map(median, zip(*rounds, strict=True)), strict=True))
    greedy = seconds["Token, greedy"]
    report.host = [
        HostTime(work, each, None if "voice" in cases[work] else each / greedy)
        for work, each in seconds.items()
    ]
    worst = max(each.against_greedy or 0 for each in report.host)
    report.notes.append(
        f"The host's times are medians of {ROUNDS} replies, with the graphs replaced by stored outputs. "
        f"At worst a token costs {worst:.1f} times a greedy one."
    )


def _step_seconds(engine: Engine, **given: Any) -> float:
    """Runs a request as far as its codes. Returns the time of each code, or of each token after the first."""
    model, events = engine.model, queue.SimpleQueue[Any]()
    prompt = model.prompts.build([{"role": "user", "content": QUESTIONS[0]}], speaking="voice" in given)
    tokens = min(TOKENS, model.settings.max_model_len - len(prompt))
    options = Options(**{"seed": 0, "max_new_tokens": tokens, **given})
    pipelines.chat(request := Request(events.put), model, prompt, options, exact_speech=True)
    request.stages = [stage for stage in request.stages if stage.needs_slot]
    engine.submit(request)
    while not isinstance(reply := events.get(), Reply):
        if isinstance(reply, OmniError):
            raise reply
    steps = len(reply.codes) if request.speaks else len(reply.token_ids) - 1
    return (reply.timings["total"] - reply.timings["first_token"]) / max(1, steps)
