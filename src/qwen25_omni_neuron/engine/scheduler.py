"""Chooses the next batch of calls. It has no thread, no tensor and no state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qwen25_omni_neuron.components.calls import Call

URGENT_SECONDS = 3.0  # a playing voice with less sound in hand than this goes first
# Voices leave one turn in this many to the call that has waited longest, once it has waited long enough.
TURNS_IN_A_ROUND, PATIENCE_SECONDS = 4, 0.05
LEAST_SLACK_SECONDS, WHOLE_SLACK_SECONDS, STARTING_LEAD = 0.1, 10.0, 0.3


@dataclass
class Listener:
    """Someone who plays a request's speech as it arrives."""

    arrived: float
    deadline: float = math.inf  # when they run out of sound. It is infinite until the first sound.
    received: float = 0.0  # seconds of sound, in all

    @property
    def is_playing(self) -> bool:
        """Whether any sound has reached them."""
        return self.deadline < math.inf

    def lead(self, now: float) -> float:
        """The seconds of sound that they have in hand."""
        return max(0.0, self.deadline - now) if self.is_playing else 0.0

    def receive(self, seconds: float, now: float) -> None:
        """Notes that they got this many more seconds of sound."""
        self.deadline = (max(self.deadline, now) if self.is_playing else now) + seconds
        self.received += seconds


@dataclass(frozen=True, eq=False)
class ReadyCall:
    """A call that can run now."""

    call: Call
    since: float  # when it became ready
    listener: Listener | None = None  # None for text, and for speech that is returned whole
    depth: int = 0  # its stage's place in the pipeline: later stages are nearer to the listener
    owner: Any = None  # the caller's own reference


def pick(ready: Sequence[ReadyCall], now: float, turn: int) -> list[ReadyCall]:
    """Returns the call to run next, and the calls that can share its batch. `turn` counts the batches."""
    by_age = sorted(ready, key=lambda each: each.since)
    batch = [_first(by_age, now, turn)]
    runner = batch[0].call.runner
    for other in by_age:
        shares_runner = other is not batch[0] and other.call.runner is runner
        if shares_runner and runner.fits([each.call.item for each in (*batch, other)]):
            batch.append(other)
    return batch


def _first(by_age: list[ReadyCall], now: float, turn: int) -> ReadyCall:
    """Playing voices that are short of sound, then voices that have not started, then the oldest call."""
    urgent, starting, oldest = {}, {}, None
    for each in by_age:
        listener = each.listener
        if listener and not listener.is_playing:
            starting[each] = listener.arrived, -each.depth
            continue
        oldest = oldest or each
        if listener and listener.deadline - now < URGENT_SECONDS:
            urgent[each] = listener.deadline, -each.depth
    voices = urgent or starting
    if oldest and (not voices or (turn % TURNS_IN_A_ROUND == 0 and now - oldest.since >= PATIENCE_SECONDS)):
        return oldest
    return min(voices, key=voices.__getitem__)


def share_cores(calls: Sequence[ReadyCall], cores: int, now: float) -> dict[ReadyCall, int]:
    """Divides the host's cores among its calls, in inverse proportion to the time that each can wait."""

    def slack(each: ReadyCall) -> float:
        if each.listener is None:
            return max(LEAST_SLACK_SECONDS, WHOLE_SLACK_SECONDS - (now - each.since))
        return max(
            LEAST_SLACK_SECONDS, each.listener.lead(now) if each.listener.is_playing else STARTING_LEAD
        )

    slacks = {each: slack(each) for each in sorted(calls, key=lambda each: each.since)}
    shares = dict.fromkeys(slacks, 0)
    for _ in range(cores):
        shares[min(slacks, key=lambda each: slacks[each] * (shares[each] + 1))] += 1
    return shares
