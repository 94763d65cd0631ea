"""Chooses the device's next batch, and shares the host's cores. It has no thread, no tensor and no state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qwen25_omni_neuron.components.calls import Call

# A playing voice goes first while it has less sound in hand than this. Its chunks grow, and take longer to
# make, so the margin grows from the first figure to the second, by a share of the sound so far.
FIRST_URGENT_SECONDS, URGENT_SECONDS, URGENT_SHARE = 0.5, 3.0, 0.3
# Voices leave one turn in this many to the call that has waited longest, once it has waited long enough.
TURNS_IN_A_ROUND, PATIENCE_SECONDS = 4, 0.05
# How long a call on the host is taken to be able to wait, at least and at most.
LEAST_SLACK_SECONDS, MOST_SLACK_SECONDS = 0.1, 10.0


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

    def is_urgent(self, now: float) -> bool:
        """Whether they are playing, and short of sound."""
        return self.deadline - now < min(URGENT_SECONDS, FIRST_URGENT_SECONDS + URGENT_SHARE * self.received)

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
    starting = [each for each in by_age if each.listener and not each.listener.is_playing]
    others = [each for each in by_age if not each.listener or each.listener.is_playing]
    if others and turn % TURNS_IN_A_ROUND == 0 and now - others[0].since >= PATIENCE_SECONDS:
        return others[0]
    urgent = {
        each: (each.listener.deadline, -each.depth)
        for each in others
        if each.listener and each.listener.is_urgent(now)
    }
    if urgent:
        return min(urgent, key=urgent.__getitem__)
    if len({id(each.listener) for each in starting}) == 1:
        return max(starting, key=lambda each: each.depth)
    # Several new voices take turns, so that they reach each stage together and share its batches.
    return (starting or others)[0]


def share_cores(calls: Sequence[ReadyCall], cores: int, now: float) -> dict[ReadyCall, int]:
    """Divides the host's cores among its calls, in inverse proportion to the time that each can wait."""
    is_pressed = any(each.listener and each.listener.is_urgent(now) for each in calls)

    def slack(each: ReadyCall) -> float:
        if each.listener is None:
            return MOST_SLACK_SECONDS - (now - each.since)  # it shrinks, so the call is never starved
        if each.listener.is_playing:
            return each.listener.lead(now)
        return MOST_SLACK_SECONDS if is_pressed else FIRST_URGENT_SECONDS

    by_age = sorted(calls, key=lambda each: each.since)
    slacks = {each: max(LEAST_SLACK_SECONDS, slack(each)) for each in by_age}
    shares = dict.fromkeys(slacks, 0)
    for _ in range(cores):
        shares[min(slacks, key=lambda each: slacks[each] * (shares[each] + 1))] += 1
    return shares
