"""The scheduler's rules, with no model."""

import itertools
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron.components.calls import Call, Runner
from qwen25_omni_neuron.engine.scheduler import (
    MOST_SLACK_SECONDS,
    RESERVE_SECONDS,
    TEXT_LIMIT_SECONDS,
    TEXT_TURN_SECONDS,
    ReadyCall,
    pick,
    share_cores,
)

NOW, CALL_SECONDS = 100.0, 0.01


class Bucket(Runner):
    """Its items are sizes, and a call has room for so much."""

    def __init__(self, room):
        self.room = room

    def fits(self, items):
        return sum(items) <= self.room

    def run(self, items):
        raise AssertionError("the scheduler runs nothing")


ALONE, RUNNERS = Bucket(1), [Bucket(3), Bucket(3), Bucket(8)]
PURPOSES = ("playing", "held", "text")
SLACKS = st.floats(-1, 5)


def calls(*purposes):
    call = st.builds(Call, st.sampled_from(RUNNERS), st.integers(1, 3))
    times, purpose = st.floats(0, 2 * NOW), st.sampled_from(purposes or PURPOSES)
    return st.lists(st.builds(ReadyCall, call, st.floats(0, NOW), times, purpose), min_size=1, max_size=8)


def ready(purpose="text", due=NOW, since=NOW):
    return ReadyCall(Call(ALONE, 1), since, due, purpose)


def picked(waiting, running=(), slack=math.inf, text_waited=0):
    return pick(waiting, running, text_waited, lambda: slack, lambda batch: CALL_SECONDS * len(batch))


@given(calls(), calls("background"), SLACKS)
def test_work_in_the_background_changes_no_choice(waiting, background, slack):
    assert picked([*background, *waiting], slack=slack) == picked(waiting, slack=slack)


def test_work_in_the_background_takes_only_a_device_that_is_idle_and_can_be_spared():
    newer, older = ready("background"), ready("background", since=NOW - 1)
    assert picked([newer, older]) == [older]
    assert picked([older], running=[[ready()]]) == picked([older], running=[[newer]]) == []
    assert picked([older], slack=RESERVE_SECONDS) == []


@given(calls())
def test_a_batch_is_one_runners_fits_its_bucket_and_leaves_out_nothing_that_would_fit(waiting):
    before = list(waiting)
    batch = picked(waiting)
    runner, size = batch[0].call.runner, sum(each.call.item for each in batch)
    assert len(set(batch)) == len(batch) and set(batch) <= set(waiting)
    assert {each.call.runner for each in batch} == {runner} and size <= runner.room
    left = [each for each in waiting if each not in batch and each.call.runner is runner]
    assert all(size + each.call.item > runner.room for each in left)
    assert waiting == before and picked(waiting) == batch


@given(calls(), SLACKS, st.floats(0, 2))
def test_an_idle_device_always_gets_a_call(waiting, slack, text_waited):
    assert picked(waiting, slack=slack, text_waited=text_waited)


@given(calls(), calls("playing"), st.floats(-1, RESERVE_SECONDS))
def test_with_no_slack_the_playing_call_that_is_due_first_goes_first(others, playing, slack):
    first = picked([*others, *playing], slack=slack, text_waited=TEXT_TURN_SECONDS)[0]
    assert first.purpose == "playing"
    assert first.due == min(each.due for each in (*others, *playing) if each.purpose == "playing")


@given(calls(), calls("held"))
def test_with_slack_the_held_call_that_is_due_first_goes_first(others, held):
    first = picked([*others, *held])[0]
    assert (first.purpose, first.due) == ("held", min(x.due for x in (*others, *held) if x.purpose == "held"))


@pytest.mark.parametrize(("spare_calls", "first"), [(1.5, "playing"), (2.5, "held")])
def test_a_new_voice_takes_only_slack_that_covers_its_call_and_the_running_one(spare_calls, first):
    slack = RESERVE_SECONDS + spare_calls * CALL_SECONDS
    assert picked([ready("held"), ready("playing")], [[ready("text")]], slack)[0].purpose == first


@pytest.mark.parametrize(
    ("others", "slack", "waited", "is_first"),
    [
        (["playing"], 1, 0, True),
        (["playing", "held"], 1, 0, False),
        (["playing", "held"], 1, TEXT_TURN_SECONDS, True),
        (["playing"], 0, TEXT_TURN_SECONDS, False),
        (["playing", "held"], -1, TEXT_LIMIT_SECONDS, True),
    ],
)
def test_text_is_never_starved(others, slack, waited, is_first):
    (first,) = picked([*map(ready, others), ready("text")], slack=slack, text_waited=waited)
    assert (first.purpose == "text") == is_first


@pytest.mark.parametrize(("slack", "rows"), [(1, 2), (0, 1)])
def test_a_held_call_shares_a_playing_ones_batch_unless_that_makes_it_late(slack, rows):
    waiting = [replace(ready(purpose), call=Call(RUNNERS[0], 1)) for purpose in ("playing", "held")]
    assert len(picked(waiting, slack=slack)) == rows


@given(calls(), calls(), SLACKS)
def test_a_call_that_can_join_a_running_batchs_next_step_is_never_queued_apart(waiting, others, slack):
    running = picked(others)
    runner, size = running[0].call.runner, sum(each.call.item for each in running)
    for each in picked(waiting, [running], slack):
        assert each.call.runner is not runner or size + each.call.item > runner.room


@pytest.mark.parametrize(
    ("running", "slack", "queued"),
    [
        ("text", 1, {"text", "held", "playing"}),
        ("playing", 1, {"text", "held", "playing"}),
        ("held", 1, {"held"}),
        ("playing", 0, set()),
    ],
)
def test_no_call_is_queued_that_would_hold_up_a_more_urgent_ones_next_step(running, slack, queued):
    later = {purpose: ready(purpose, due=NOW + 1) for purpose in PURPOSES}
    assert {purpose for purpose in PURPOSES if picked([later[purpose]], [[ready(running)]], slack)} == queued


@given(calls(), st.integers(1, 24), st.booleans())
def test_every_core_is_given_out_and_a_voice_with_less_sound_gets_no_fewer(waiting, cores, is_tight):
    shares = share_cores(waiting, cores, NOW, is_tight)
    assert set(shares) == set(waiting) and sum(shares.values()) == cores
    for one, other in itertools.permutations([each for each in waiting if each.purpose == "playing"], 2):
        assert one.due >= other.due or shares[one] >= shares[other]


@pytest.mark.parametrize(
    ("waiting", "is_tight", "expected"),
    [
        ([ready("held")], False, [6]),
        ([ready(), ready(), ready()], False, [2, 2, 2]),
        ([ready("held"), ready()], False, [6, 0]),
        ([ready("held"), ready("playing", NOW + 1)], True, [0, 6]),
        ([ready("playing"), ready(since=NOW - MOST_SLACK_SECONDS)], True, [3, 3]),
    ],
    ids=["alone", "equals", "a first chunk", "a voice short of sound", "nothing starves"],
)
def test_the_cores_go_to_the_calls_that_cannot_wait(waiting, is_tight, expected):
    shares = share_cores(waiting, 6, NOW, is_tight)
    assert [shares[each] for each in waiting] == expected
