"""The state of one request. Nothing else changes its reply: neither the clock nor another request."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from qwen25_omni_neuron.components.calls import Call, Until, Work
from qwen25_omni_neuron.engine.cache.leases import Lease
from qwen25_omni_neuron.engine.cache.pool import Claim
from qwen25_omni_neuron.engine.outputs import FinishReason, TokenLogprob, ToolCall
from qwen25_omni_neuron.engine.pacing.listener import Listener, SpeechProgress

ADMITTED = object()  # the event that says a request has stopped waiting and begun to run

# Takes a request's events, on the engine's thread. The last is its result or an `OmniError`.
Sink = Callable[[Any], None]


@dataclass(eq=False)
class Stage:
    """One generator of a request's pipeline, and what it waits for."""

    name: str
    steps: Work[None]
    needs_slot: bool = False  # it keeps the request among the `max_num_seqs`, and keeps its blocks
    waits_for: Call | Until | None = field(default_factory=lambda: Until(lambda: True))  # None: in a call
    since: float = 0.0


@dataclass(eq=False)
class Request:
    """One request's state. A client creates it, a pipeline gives it stages, and the engine runs those."""

    sink: Sink
    began: float = field(default_factory=time.perf_counter)
    aborted: bool = False

    stages: list[Stage] = field(default_factory=list)  # those that have not ended, from first to last
    result: Callable[[], Any] | None = None  # makes the last event, once every stage has ended
    session: str | None = None  # the live conversation that it is a turn of
    in_background: bool = False  # it takes no slot, and gives up the device and its blocks to any other
    claims: dict[str, Claim] = field(default_factory=dict)  # on each decoder's cache
    leases: dict[str, Lease] = field(default_factory=dict)  # the granted claims, while it has a slot
    slot_freed: bool = False
    cached_rows: int = 0

    speaks: bool = False
    progress: SpeechProgress = field(default_factory=SpeechProgress)
    listener: Listener | None = None
    speed: float = 1.0  # at which the listener plays it
    held_until: float = -math.inf  # when to ask again whether its sound may be sent
    samples_read: int = 0  # by the client
    waits_for_reader: bool = False

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] | None = None
    audio: list[Tensor] = field(default_factory=list)  # in chunks, which the dispatcher sends on
    chunks_sent: int = 0
    finish_reason: FinishReason | None = None
    warnings: list[str] = field(default_factory=list)  # from its stages
    timings: dict[str, float] = field(default_factory=dict)

    def lap(self, name: str) -> None:
        """Times a phase that comes before the stages: the seconds since the last such phase ended."""
        self.timings[name] = time.perf_counter() - self.began - sum(self.timings.values())

    def mark(self, name: str) -> None:
        """Notes the seconds since the request began, the first time that `name` happens."""
        self.timings.setdefault(name, time.perf_counter() - self.began)
