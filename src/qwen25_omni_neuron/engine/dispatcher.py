"""Admits requests, advances their stages, and hands their calls to the device and to the host.

It starts no thread and is given its clock, so the projection runs it too.
"""

import copy
import math
import traceback
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from qwen25_omni_neuron.backends.protocol import CALLS_IN_FLIGHT
from qwen25_omni_neuron.components.calls import Call, Until
from qwen25_omni_neuron.components.settings import Settings
from qwen25_omni_neuron.components.vocoder.runner import SAMPLE_RATE
from qwen25_omni_neuron.engine.cache.leases import Caches, Lease
from qwen25_omni_neuron.engine.executor import Device, Outcome
from qwen25_omni_neuron.engine.host_pool import Host
from qwen25_omni_neuron.engine.outputs import AudioChunk
from qwen25_omni_neuron.engine.pacing.listener import Listener
from qwen25_omni_neuron.engine.pacing.pacer import Pacer
from qwen25_omni_neuron.engine.request import ADMITTED, Request, Stage
from qwen25_omni_neuron.engine.scheduler import RESERVE_SECONDS, Batch, ReadyCall, pick, share_cores
from qwen25_omni_neuron.errors import EngineError, OmniError
from qwen25_omni_neuron.tracebacks import log_failure

FATAL_CODES = ("rank_died", "device_error")  # after these, no request can run
RECHECK_SECONDS = 0.05  # time alone can make room for a voice, so `step` this often while there are requests


class Dispatcher:
    """The requests that wait and those that run. Other threads only read it, and append to `waiting`."""

    def __init__(
        self,
        settings: Settings,
        device: Device,
        host: Host,
        clock: Callable[[], float],
        on_fatal: Callable[[EngineError], None],
    ) -> None:
        """`on_fatal` is told of an error after which no request can run."""
        self.waiting: list[Request] = []
        self.running: list[Request] = []
        self.max_voices: int | None = None
        self.pacer = Pacer()
        self.caches, self._slots = Caches(settings), settings.max_num_seqs
        self._device, self._host, self._clock, self._on_fatal = device, host, clock, on_fatal
        self._text_turn = self._room_checked = -math.inf  # when text last ran, and room was last refused

    def step(self) -> bool:
        """Does all that can be done now, without waiting for any call. Returns whether anything happened."""
        for request in [each for each in (*self.running, *self.waiting) if each.aborted]:
            self._end(request)
        for outcome in (finished := [*self._device.finished(), *self._host.finished()]):
            self._deliver(outcome)
        resumed = self._resume_paused()
        if self._admit():
            resumed |= self._resume_paused()
        for request in self.running:
            self._send_audio(request)
        now = self._clock()
        spare = cache(lambda: self.pacer.spare(self._listeners(), now))
        on_host, on_device = self._ready_calls()
        # A call on the host can pause for long, and its voice can begin to play meanwhile.
        if on_host := [*self._host.running, *on_host]:
            ranked = self._ranked(on_host, now)
            is_tight = any(each.purpose == "held" for each in ranked) and spare() < RESERVE_SECONDS
            shares = share_cores(ranked, self._host.cores, now, is_tight)
            self._host.assign({each: shares[rank] for each, rank in zip(on_host, ranked, strict=True)})
            _mark_started(self._host.running)
        if batch := self._next_batch(on_device, now, spare):
            _mark_started(batch)
            self._device.submit(batch)
        return bool(finished or resumed or batch)

    def close(self, reason: EngineError | None) -> None:
        """Ends every request with `reason`, and waits for the calls that are running."""
        for request in [*self.running, *self.waiting]:
            self._end(request, reason)
        self.caches.close()
        self._device.close()
        self._host.close()

    def _next_batch(self, ready: list[ReadyCall], now: float, spare: Callable[[], float]) -> list[ReadyCall]:
        if not ready or len(running := self._device.running) >= CALLS_IN_FLIGHT:
            return []

        def seconds(batch: Batch) -> float:
            return self.pacer.seconds([each.call for each in batch])

        ready = self._ranked(ready, now)
        text_since = min((each.since for each in ready if each.purpose == "text"), default=now)
        batch = pick(ready, running, now - max(text_since, self._text_turn), spare, seconds)
        # Text that only shares a batch has had no turn, or else a prompt could wait behind it for good.
        if batch and batch[0].purpose == "text":
            self._text_turn = now
        return batch

    def _admit(self) -> bool:
        """Starts waiting requests in order. Other kinds may pass a request that waits for room to speak.

        While a request waits for blocks, no later request gets any, or small requests could starve it.
        """
        has_admitted, refused, is_full = False, set(), False
        for request in sorted(self.waiting, key=lambda each: each.in_background):
            kind = bool(request.claims), request.speaks, request.listener is None
            if kind in refused or (is_full and request.claims) or not self._has_room_for(request):
                refused.add(kind)
                continue
            if (leases := self._lease(request)) is None:
                is_full = True
                continue
            self.running.append(request)
            self.waiting.remove(request)
            request.lap("queue")
            request.timings |= {stage.name: 0.0 for stage in request.stages}
            request.leases, request.cached_rows = leases, leases["thinker"].cached if leases else 0
            request.sink(ADMITTED)
            has_admitted = True
        return has_admitted

    def _lease(self, request: Request) -> dict[str, Lease] | None:
        """Grants a request's claims. If they lack room, work in the background ends first."""
        if (leases := self.caches.lease(request.claims)) is not None or request.in_background:
            return leases
        for other in [each for each in self.running if each.in_background]:
            self._end(other)
        return self.caches.lease(request.claims)

    def _has_room_for(self, request: Request) -> bool:
        if request.claims and sum(bool(each.leases) for each in in_foreground(self.running)) >= self._slots:
            return False
        if not request.speaks:
            return True
        speaking = sum(each.speaks and not each.waits_for_reader for each in self.running)
        if self.max_voices is not None and speaking >= self.max_voices:
            return False
        if not request.listener:
            return True
        now = self._clock()
        if self.running and now < self._room_checked + RECHECK_SECONDS:
            return False  # the answer changes slowly, and takes a while
        if not (has_room := self.pacer.has_room(request.listener, self._listeners())):
            self._room_checked = now
        return has_room

    def _listeners(self) -> list[Listener]:
        """The streams that compete for the device.

        A client that has stopped reading does not count, once its unread sound would have finished playing.
        Over HTTP, the connection's buffers hide such a stall for some tens of seconds of sound.
        """
        now = self._clock()
        return [
            each.listener
            for each in self.running
            if each.listener and (not each.waits_for_reader or each.listener.is_playing(now))
        ]

    def _resume_paused(self) -> bool:
        resumed = False
        for request in list(self.running):
            for stage in list(request.stages):  # in order, so that each sees what the one before has made
                while isinstance(stage.waits_for, Until) and stage.waits_for.condition():
                    self._resume(request, stage, None)
                    resumed = True
        return resumed

    def _ready_calls(self) -> tuple[list[ReadyCall], list[ReadyCall]]:
        """Returns the calls that can run now, split into the host's and the device's."""
        on_host: list[ReadyCall] = []
        on_device: list[ReadyCall] = []
        for request in self.running:
            for stage in request.stages:
                if isinstance(call := stage.waits_for, Call):
                    purpose: Any = "background" if request.in_background else "text"
                    ready = ReadyCall(call, stage.since, stage.since, purpose, (request, stage))
                    (on_host if call.runner.on_host else on_device).append(ready)
        return on_host, on_device

    def _ranked(self, calls: list[ReadyCall], now: float) -> list[ReadyCall]:
        """Returns the calls, each with its purpose and its deadline as they are now."""
        front = min((each.place for each in self._listeners() if not each.is_playing(now)), default=math.inf)

        def rank(each: ReadyCall) -> ReadyCall:
            request, stage = each.owner
            if not (listener := request.listener) or (due := listener.due(stage.name, now)) is None:
                return each
            if listener.is_playing(now):
                return ReadyCall(each.call, each.since, due, "playing", each.owner)
            # A new voice's text takes turns with the first in line, whose calls it can then share.
            if stage.needs_slot and request.progress.is_opening and listener.place != front:
                due = min(due, front)
            return ReadyCall(each.call, each.since, due, "held", each.owner)

        return list(map(rank, calls))

    def _deliver(self, outcome: Outcome) -> None:
        batch, now = outcome.batch, self._clock()
        if isinstance(outcome.results, Exception):
            self._note_failure(f"A {batch[0].call.runner.component} call", outcome.results)
        frames = -sum(each.owner[0].progress.frames for each in batch)
        for row, (request, stage) in enumerate(each.owner for each in batch):
            if stage not in request.stages:
                continue  # its request has ended meanwhile
            if isinstance(outcome.results, Exception):
                self._end(request, outcome.results)
            else:
                request.timings[stage.name] += outcome.seconds
                self._resume(request, stage, outcome.results[row])
        if not isinstance(outcome.results, Exception):
            frames += sum(each.owner[0].progress.frames for each in batch)
            vocoded = frames if batch[0].owner[1].name == "vocoder" else None
            self.pacer.note([each.call for each in batch], min(each.since for each in batch), now, vocoded)

    def _resume(self, request: Request, stage: Stage, result: Any) -> None:
        began, stage.waits_for, chunks = self._clock(), None, len(request.audio)
        try:
            stage.waits_for = stage.steps.send(result)
        except StopIteration:
            request.stages.remove(stage)
        except Exception as error:
            self._note_failure(f"The {stage.name} stage", error)
            return self._end(request, error)
        stage.since = self._clock()
        request.timings[stage.name] += stage.since - began
        if request.listener:
            request.listener.made += _seconds(request.audio[chunks:]) / request.speed
        if len(request.audio) > chunks or stage not in request.stages:
            request.held_until = -math.inf
        if not request.stages:
            self._send_audio(request)
            self._end(request)
        elif not any(each.needs_slot for each in request.stages):
            self._free_slot(request)

    def _send_audio(self, request: Request) -> None:
        """Sends the chunks that have not gone yet, unless a voice must gather more before it plays."""
        if not (unsent := request.audio[request.chunks_sent :]):
            return
        if listener := request.listener:
            now = self._clock()
            if not all(isinstance(stage.waits_for, Until) for stage in request.stages):  # more can be made
                if now < request.held_until:
                    return
                is_alone = len(in_foreground(self.running)) == 1
                if hold := self.pacer.hold(listener, self._listeners(), now, is_alone):
                    request.held_until, listener.is_held = now + min(hold / 2, RECHECK_SECONDS), True
                    return
            listener.receive(now)
        request.mark("first_audio")
        request.chunks_sent = len(request.audio)
        for chunk in unsent:
            request.sink(AudioChunk(chunk.numpy().copy(), SAMPLE_RATE))

    def _free_slot(self, request: Request) -> None:
        request.slot_freed = True
        self.caches.give_back(request.leases)
        request.leases = {}

    def _end(self, request: Request, error: Exception | None = None) -> None:
        """Ends a request and sends its last event. Its stages are dropped, as a client may keep it."""
        self._free_slot(request)
        (self.running if request in self.running else self.waiting).remove(request)
        for stage in request.stages:
            stage.steps.close()
            stage.waits_for = None
        result, request.result, request.stages, request.listener = request.result, None, [], None
        if result and not request.aborted:
            request.sink(self._built(result) if error is None else own_copy(error))

    def _built(self, result: Callable[[], Any]) -> Any:
        """A request's result, or the error that building it raised."""
        try:
            return result()
        except Exception as error:
            self._note_failure("Building a result", error)
            return own_copy(error)

    def _note_failure(self, what: str, error: Exception) -> None:
        log_failure(what, error)
        traceback.clear_frames(error.__traceback__)  # a client may keep the error, but not the runners
        if isinstance(error, EngineError) and error.code in FATAL_CODES:
            self._on_fatal(error)


def in_foreground(requests: list[Request]) -> list[Request]:
    """The requests that someone waits for, which leaves out those in the background."""
    return [each for each in list(requests) if not each.in_background]


def _seconds(chunks: list[Tensor]) -> float:
    return sum(chunk.numel() for chunk in chunks) / SAMPLE_RATE


def _mark_started(calls: list[ReadyCall]) -> None:
    for each in calls:
        each.owner[1].waits_for = None


def own_copy(error: Exception) -> OmniError:
    """Copies an error. One failure can end several requests, and each is raised in a thread of its own."""
    ours = isinstance(error, OmniError)
    failure: Any = copy.copy(error) if ours else EngineError(f"The request failed: {error!r}")
    # The cause holds the traceback. One of ours that was never raised, such as `closed`, has none to show.
    failure.__cause__ = error.__cause__ if ours and (error.__cause__ or not error.__traceback__) else error
    return failure
