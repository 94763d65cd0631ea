"""Chooses the device's next batch, and shares the host's cores. It has no thread, no tensor and no state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qwen25_omni_neuron.components.calls import Call

# A playing voice goes first while it has less sound in hand than this. Its chunks grow, and take longer to
# make, so the margin grows from the first figure to the second, by a share of the sound so far.
FIRST_URGENT_SECONDS, URGENT_SECONDS, URGENT_SHARE = 0.5, 3.0, 0.3
# With less sound in hand than this, a voice cannot afford another's call between two of its own.
PRESSING_SECONDS = 1.0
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
    depth: int = 0  # among the calls of one voice, a deeper one is nearer to its next sound
    owner: Any = None  # the caller's own reference

    def is_pressing(self, now: float) -> bool:
        """Whether its listener is waiting for the first sound, or is about to run out of sound."""
        if (listener := self.listener) is None:
            return False
        return not listener.is_playing or (listener.is_urgent(now) and listener.lead(now) < PRESSING_SECONDS)


def pick(
    ready: Sequence[ReadyCall], now: float, turn: int, running: Sequence[Sequence[ReadyCall]] = ()
) -> list[ReadyCall]:
    """Returns the call to queue next, and the calls that can share its batch. `turn` counts the batches.

    `running` has the batches that are on the device. If the choice is better made after those, it is empty.
    """
    by_age = sorted(ready, key=lambda each: each.since)
    # A call that can share a running batch waits to join that batch's next step. Or else the two would take
    # turns for good, each in a call of its own.
    by_age = [each for each in by_age if not any(_should_share(batch, each) for batch in running)]
    pressing = [each for batch in running for each in batch if each.is_pressing(now)]
    if (first := _first(by_age, pressing, now, turn)) is None:
        return []
    batch = [first]
    for other in by_age:
        if other is not first and _can_share(batch, other):
            batch.append(other)
    return _first_batch(batch)


def _first_batch(calls: Sequence[ReadyCall]) -> list[ReadyCall]:
    return [calls[at] for at in calls[0].call.runner.first_batch([each.call.item for each in calls])]


def _should_share(batch: Sequence[ReadyCall], other: ReadyCall) -> bool:
    return _can_share(batch, other) and other in _first_batch([*batch, other])


def _can_share(batch: Sequence[ReadyCall], other: ReadyCall) -> bool:
    runner = other.call.runner
    return batch[0].call.runner is runner and runner.fits([each.call.item for each in (*batch, other)])


def _first(by_age: list[ReadyCall], pressing: list[ReadyCall], now: float, turn: int) -> ReadyCall | None:
    """Playing voices that are short of sound, then voices that have not started, then the oldest call.

    What is queued cannot be overtaken. So no call of lower priority is queued behind the `pressing` calls on
    the device, whose next steps would have to wait for it.
    """
    by_age = [
        each
        for each in by_age
        if not any(other.listener is each.listener and other.depth > each.depth for other in pressing)
    ]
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
    if any(each.listener and each.listener.is_playing for each in pressing):
        return None
    if len({id(each.listener) for each in starting}) == 1:
        return max(starting, key=lambda each: each.depth)
    if starting:  # several new voices take turns, so that they reach each stage together and share batches
        return starting[0]
    return others[0] if others and not pressing else None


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
