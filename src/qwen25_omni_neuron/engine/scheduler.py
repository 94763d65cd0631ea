"""Chooses the device's next batch, and shares the host's cores. It has no thread, no tensor and no state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

from qwen25_omni_neuron.components.calls import Call

# Text gets a turn this often among voices that are starting, and this often even if a listener runs dry.
TEXT_TURN_SECONDS, TEXT_LIMIT_SECONDS = 0.1, 1.0
# Other work leaves the listeners this much of their slack, for what a forecast cannot know.
RESERVE_SECONDS = 0.05
# How long a call on the host is taken to be able to wait, at least and at most.
LEAST_SLACK_SECONDS, MOST_SLACK_SECONDS = 0.1, 10.0

Batch = Sequence["ReadyCall"]


@dataclass(frozen=True, eq=False)
class ReadyCall:
    """A call that can run now."""

    call: Call
    since: float  # when it became ready
    due: float = 0.0  # when its sound is needed. For a voice that is held, that is as if it had never waited.
    # Speech that is returned whole counts as text.
    purpose: Literal["playing", "held", "text", "background"] = "text"
    owner: Any = None  # the caller's own reference


def pick(
    ready: Sequence[ReadyCall],
    running: Sequence[Batch],
    text_waited: float,
    slack: Callable[[], float],
    seconds: Callable[[Batch], float],
) -> list[ReadyCall]:
    """Returns the call to queue next, and the calls that can share its batch.

    `running` has the batches that are on the device. If the choice is better made after those, it is empty.
    `text_waited` is how long text has been ready with no turn. `slack` gives how long the listeners who are
    playing could go without work, and `seconds` how long a batch takes.
    """
    is_anyone_playing = any(each.purpose == "playing" for each in chain(ready, *running))
    if all(each.purpose == "background" for each in ready):
        # A voice that is playing may be on the host just now, and need the device next.
        oldest = sorted(ready, key=lambda each: each.since)[:1]
        return oldest if oldest and not running and slack() - RESERVE_SECONDS >= seconds(oldest) else []
    ready = [each for each in ready if each.purpose != "background"]
    # A call that can share a running batch waits to join that batch's next step. Or else the two would take
    # turns for good, each in a call of its own.
    ready = [each for each in ready if not any(_should_share(batch, each) for batch in running)]
    ready.sort(key=lambda each: (each.due, each.since))
    playing, held, text = (_first(ready, purpose) for purpose in ("playing", "held", "text"))
    if text and text_waited >= TEXT_LIMIT_SECONDS:
        return _batch_of(text, ready)

    def can_spare(batch: Batch) -> bool:
        return not is_anyone_playing or slack() - RESERVE_SECONDS >= sum(map(seconds, (*running, batch)))

    # What is queued cannot be overtaken. So it would hold up the next step of a running call that is more
    # urgent, which is not ready until that one ends.
    on_device = sorted(chain(*running), key=lambda each: each.due)
    starting, sounding = _first(on_device, "held"), _first(on_device, "playing")
    other = text if text and (text_waited >= TEXT_TURN_SECONDS or not (held or starting)) else held
    if other and can_spare(batch := _batch_of(other, ready)):
        return batch
    if not playing:
        return []
    batch = _batch_of(playing, ready)
    if can_spare(batch):
        return [] if starting else batch
    if sounding and sounding.due < playing.due:
        return []
    # Others' calls would make the batch larger and slower. That may take half the reserve.
    own = _batch_of(playing, [each for each in ready if each.purpose == "playing"])
    return batch if seconds(batch) - seconds(own) <= slack() - RESERVE_SECONDS / 2 else own


def _first(calls: Sequence[ReadyCall], purpose: str) -> ReadyCall | None:
    return next((each for each in calls if each.purpose == purpose), None)


def _batch_of(first: ReadyCall, ready: Sequence[ReadyCall]) -> list[ReadyCall]:
    batch = [first]
    for other in ready:
        if other is not first and _can_share(batch, other):
            batch.append(other)
    return _first_batch(batch)


def _first_batch(calls: Batch) -> list[ReadyCall]:
    return [calls[at] for at in calls[0].call.runner.first_batch([each.call.item for each in calls])]


def _should_share(batch: Batch, other: ReadyCall) -> bool:
    return _can_share(batch, other) and other in _first_batch([*batch, other])


def _can_share(batch: Batch, other: ReadyCall) -> bool:
    runner = other.call.runner
    return batch[0].call.runner is runner and runner.fits([each.call.item for each in (*batch, other)])


def share_cores(calls: Sequence[ReadyCall], cores: int, now: float, is_tight: bool) -> dict[ReadyCall, int]:
    """Divides the host's cores among its calls, in inverse proportion to the time that each can wait.

    `is_tight` says that the listeners who are playing have no time to spare.
    """

    def slack(each: ReadyCall) -> float:
        if each.purpose == "text":
            return MOST_SLACK_SECONDS - (now - each.since)  # it shrinks, so the call is never starved
        return MOST_SLACK_SECONDS if is_tight and each.purpose == "held" else each.due - now

    by_due = sorted(calls, key=lambda each: (each.due, each.since))
    slacks = {each: max(LEAST_SLACK_SECONDS, slack(each)) for each in by_due}
    shares = dict.fromkeys(slacks, 0)
    for _ in range(cores):
        shares[min(slacks, key=lambda each: slacks[each] * (shares[each] + 1))] += 1
    return shares
