"""Replays recorded replies through the engine's own dispatcher, on a simulated clock."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from qwen25_omni_neuron.components.calls import Call, Until, Work
from qwen25_omni_neuron.components.settings import Settings
from qwen25_omni_neuron.diagnostics.lower.projection.graphs import GraphName
from qwen25_omni_neuron.diagnostics.lower.projection.overheads import CallTime
from qwen25_omni_neuron.diagnostics.lower.projection.recording import ReplyTrace, StageTrace
from qwen25_omni_neuron.diagnostics.player import gaps_between
from qwen25_omni_neuron.engine.cache.pool import Claim
from qwen25_omni_neuron.engine.dispatcher import RECHECK_SECONDS, Dispatcher
from qwen25_omni_neuron.engine.executor import Device, Outcome
from qwen25_omni_neuron.engine.host_pool import Host
from qwen25_omni_neuron.engine.outputs import AudioChunk
from qwen25_omni_neuron.engine.pacing.listener import Listener
from qwen25_omni_neuron.engine.request import Request, Stage
from qwen25_omni_neuron.engine.scheduler import ReadyCall
from qwen25_omni_neuron.errors import OmniError

_CLAIMS = {"thinker": Claim(b"", 1)}  # a request needs one in order to take a slot


@dataclass(frozen=True)
class Machine:
    """A chip and its share of the host, at one end of the cost model's ranges."""

    settings: Settings
    calls: Mapping[GraphName, CallTime]
    host_cores: int
    vocoder_core_seconds: float  # for each second of sound
    vocoder_serial_share: float = 0.0
    row_seconds: float = 0.0  # the engine's, for each request in a call


@dataclass
class SimulatedPlayback:
    """How one reply went. Its times count from its arrival."""

    arrived: float
    seconds: float = 0.0  # until its end
    chunks: list[tuple[float, float]] = field(default_factory=list)  # when it came, and its length
    busy: dict[str, float] = field(default_factory=dict)  # each stage's own time
    before_audio: dict[str, float] = field(default_factory=dict)  # the same, up to the first chunk

    @property
    def first_audio(self) -> float:
        """When the first chunk came."""
        return self.chunks[0][0]

    @property
    def end(self) -> float:
        """When the last chunk came."""
        return self.chunks[-1][0]

    @property
    def silence(self) -> float:
        """The sum of the gaps that an unbuffered player has. A buffer of this length removes them."""
        return sum(gaps_between(self.chunks), 0.0)


class Simulation:
    """One engine on a `Machine`."""

    def __init__(self, machine: Machine) -> None:
        self.now = 0.0
        self._device, self._host = _SimulatedDevice(machine, self._advance), _SimulatedHost(machine)
        self.dispatcher = Dispatcher(
            machine.settings, self._device, self._host, lambda: self.now, _raise_if_error
        )

    def play(self, arrivals: Iterable[tuple[float, ReplyTrace]]) -> list[SimulatedPlayback]:
        """Runs the replies to their end. Each arrival is (seconds from now, trace), earliest first."""
        coming = deque((SimulatedPlayback(self.now + delay), recording) for delay, recording in arrivals)
        playbacks, dispatcher = [playback for playback, _ in coming], self.dispatcher
        while coming or dispatcher.waiting or dispatcher.running:
            while coming and coming[0][0].arrived <= self.now:
                dispatcher.waiting.append(self._request(*coming.popleft()))
            if not dispatcher.step():
                until_arrival = coming[0][0].arrived - self.now if coming else math.inf
                until_done = min(self._device.until_done(), self._host.until_done())
                self._advance(min(until_arrival, until_done, RECHECK_SECONDS))
        return playbacks

    def _advance(self, seconds: float) -> None:
        self.now += seconds
        self._device.advance(seconds)
        self._host.advance(seconds)

    def _request(self, playback: SimulatedPlayback, recording: ReplyTrace) -> Request:
        def hear(event: object) -> None:
            _raise_if_error(event)
            playback.seconds = self.now - playback.arrived
            if isinstance(event, AudioChunk):
                playback.chunks.append((self.now - playback.arrived, len(event.audio) / event.sample_rate))
                playback.before_audio = playback.before_audio or dict(playback.busy)

        request = Request(hear, result=dict, claims=_CLAIMS, speaks="talker" in recording.stages)
        if recording.plan:
            request.listener = Listener(playback.arrived, recording.plan, request.progress)
        made: Counter[str] = Counter()
        playback.busy = request.timings

        def replay(name: str, trace: StageTrace) -> Work[None]:
            for action in trace.actions:
                if isinstance(action, Call):
                    yield action
                    made[name] += 1
                elif isinstance(action, torch.Tensor):
                    request.audio.append(action)
                elif isinstance(action, dict):
                    vars(request.progress).update(action)
                elif made[action.stage] < action.calls:
                    yield Until(lambda wait=action: made[wait.stage] >= wait.calls)  # type: ignore[misc]

        stages = recording.stages.items()
        request.stages = [Stage(name, replay(name, trace), trace.needs_slot) for name, trace in stages]
        return request


def _raise_if_error(event: object) -> None:
    if isinstance(event, OmniError):
        raise event


def _graph_of(batch: list[ReadyCall]) -> GraphName:
    runner: Any = batch[0].call.runner
    return runner.component, runner.bucket([each.call.item for each in batch])


class _SimulatedDevice(Device):
    def __init__(self, machine: Machine, spend: Callable[[float], None]) -> None:
        """`spend` advances the clock by the engine's own time, in which it does nothing else."""
        self._machine, self._spend = machine, spend
        self._outcomes: deque[Outcome] = deque()
        self._last: GraphName | None = None
        self._worked = 0.0  # seconds spent on the running batch

    @property
    def running(self) -> list[list[ReadyCall]]:
        return [each.batch for each in self._outcomes]

    def submit(self, batch: list[ReadyCall]) -> None:
        call = self._machine.calls[graph := _graph_of(batch)]
        seconds, self._last = call.seconds + call.change * (graph != self._last), graph
        self._outcomes.append(Outcome(batch, [None] * len(batch), seconds))

    def finished(self) -> list[Outcome]:
        if self.until_done() > 1e-9:
            return []
        self._worked, outcome, machine = 0.0, self._outcomes.popleft(), self._machine
        self._spend(machine.calls[_graph_of(outcome.batch)].engine + len(outcome.batch) * machine.row_seconds)
        return [outcome]

    def close(self) -> None:
        self._outcomes.clear()

    def until_done(self) -> float:
        """The seconds until the running batch ends."""
        return self._outcomes[0].seconds - self._worked if self._outcomes else math.inf

    def advance(self, seconds: float) -> None:
        self._worked += seconds if self._outcomes else 0


@dataclass
class _HostCall:
    core_seconds_left: float
    speed: float = 0.0  # in cores
    seconds: float = 0.0

    @property
    def is_done(self) -> bool:
        return self.core_seconds_left < 1e-9


class _SimulatedHost(Host):
    def __init__(self, machine: Machine) -> None:
        self.cores, self._machine = machine.host_cores, machine
        self._calls: dict[ReadyCall, _HostCall] = {}

    @property
    def running(self) -> list[ReadyCall]:
        return list(self._calls)

    def assign(self, shares: Mapping[ReadyCall, int]) -> None:
        machine = self._machine
        for ready, threads in shares.items():
            call = self._calls.setdefault(ready, _HostCall(ready.call.item * machine.vocoder_core_seconds))
            call.speed = threads / (1 + machine.vocoder_serial_share * (threads - 1))  # Amdahl's law

    def finished(self) -> list[Outcome]:
        done = [ready for ready, call in self._calls.items() if call.is_done]
        return [Outcome([ready], [None], self._calls.pop(ready).seconds) for ready in done]

    def close(self) -> None:
        self._calls.clear()

    def until_done(self) -> float:
        """The seconds until a call ends."""
        working = [call for call in self._calls.values() if call.speed]
        return min((call.core_seconds_left / call.speed for call in working), default=math.inf)

    def advance(self, seconds: float) -> None:
        for call in self._calls.values():
            if call.speed:
                worked = min(seconds, call.core_seconds_left / call.speed)
                call.core_seconds_left -= worked * call.speed
                call.seconds += worked
