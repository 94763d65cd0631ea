"""The scheduler's rules, with no model."""

import itertools
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron.components.calls import Call, Runner
from qwen25_omni_neuron.engine.scheduler import (
    FIRST_URGENT_SECONDS,
    MOST_SLACK_SECONDS,
    PATIENCE_SECONDS,
    TURNS_IN_A_ROUND,
    URGENT_SECONDS,
    Listener,
    ReadyCall,
    pick,
    share_cores,
)

NOW = 100.0


class Bucket(Runner):
    """Its items are sizes, and a call has room for so much."""

    def __init__(self, room):
        self.room = room

    def fits(self, items):
        return sum(items) <= self.room

    def run(self, items):
        raise AssertionError("the scheduler runs nothing")


ALONE, RUNNERS = Bucket(1), [Bucket(3), Bucket(3), Bucket(8)]
PAST = st.floats(0, NOW)
STARTING = st.builds(Listener, PAST)
PLAYING = st.builds(Listener, PAST, st.floats(NOW - 5, NOW + 10), st.just(60))
ANYONE = st.none() | STARTING | PLAYING
TURNS = st.integers(1, 1000)


def calls(listeners=ANYONE):
    call = st.builds(Call, st.sampled_from(RUNNERS), st.integers(1, 3))
    return st.lists(st.builds(ReadyCall, call, PAST, listeners, st.integers(0, 4)), min_size=1, max_size=8)


def ready(listener=None, since=NOW, depth=0):
    return ReadyCall(Call(ALONE, 1), since, listener, depth)


def is_urgent(each):
    return each.listener is not None and each.listener.deadline < NOW + URGENT_SECONDS


@given(calls(), TURNS)
def test_a_batch_is_one_runners_fits_its_bucket_and_leaves_out_nothing_that_would_fit(waiting, turn):
    before = list(waiting)
    batch = pick(waiting, NOW, turn)
    runner, size = batch[0].call.runner, sum(each.call.item for each in batch)
    assert len(set(batch)) == len(batch) and set(batch) <= set(waiting)
    assert {each.call.runner for each in batch} == {runner} and size <= runner.room
    left = [each for each in waiting if each not in batch and each.call.runner is runner]
    assert all(size + each.call.item > runner.room for each in left)
    assert waiting == before and pick(waiting, NOW, turn) == batch


@given(calls(STARTING), st.floats(-5, URGENT_SECONDS - 0.01), TURNS)
def test_a_voice_that_has_not_started_never_goes_before_one_that_is_short_of_sound(starting, left, turn):
    playing = ready(Listener(arrived=NOW, deadline=NOW + left, received=60))
    assert pick([*starting, playing], NOW, turn) == [playing]


@given(calls(), TURNS.filter(lambda turn: turn % TURNS_IN_A_ROUND))
def test_the_nearest_deadline_goes_first_and_of_its_stages_the_last(waiting, turn):
    waiting.append(ready(Listener(0, NOW + 0.5, received=60)))
    first = pick(waiting, NOW, turn)[0]
    assert first.listener.deadline == min(each.listener.deadline for each in waiting if is_urgent(each))
    equals = [
        each for each in waiting if is_urgent(each) and each.listener.deadline == first.listener.deadline
    ]
    assert first.depth == max(each.depth for each in equals)


@pytest.mark.parametrize(("received", "lead"), [(60, URGENT_SECONDS), (1, FIRST_URGENT_SECONDS + 0.4)])
def test_a_new_voice_starts_once_the_playing_ones_have_enough_sound(received, lead):
    new = Listener(arrived=1)
    early, late = ready(new, since=0, depth=1), ready(new, depth=2)
    assert pick([ready(Listener(0, NOW + lead, received), since=0), early, late], NOW, 1) == [late]


def test_several_new_voices_take_turns():
    ahead, behind = ready(Listener(arrived=1), depth=3), ready(Listener(arrived=2), since=2)
    assert pick([ahead, behind], NOW, 1) == [behind]


@given(calls(st.none()), TURNS)
def test_without_voices_the_oldest_call_goes_first(waiting, turn):
    assert pick(waiting, NOW, turn)[0].since == min(each.since for each in waiting)


@given(
    voices=st.lists(STARTING | PLAYING, min_size=1, max_size=6),
    texts=st.integers(1, 6),
    seconds=st.sampled_from([0.003, 0.02, 2.0]),
)
def test_voices_that_never_catch_up_keep_most_turns_and_starve_no_text(voices, texts, seconds):
    voices[0].deadline = NOW
    waiting = [*map(ready, voices), *(ready() for _ in range(texts))]
    # Each call may have to let all the others have one of the shared turns first.
    longest = TURNS_IN_A_ROUND * len(waiting) + math.ceil(PATIENCE_SECONDS / seconds)
    last_turns, text_turns = dict.fromkeys(range(len(voices), len(waiting)), 0), 0
    for turn in range(1, 3 * longest):
        (chosen,) = pick(waiting, NOW + (turn - 1) * seconds, turn)
        index = waiting.index(chosen)
        waiting[index] = replace(chosen, since=NOW + turn * seconds)
        if chosen.listener is None:
            last_turns[index], text_turns = turn, text_turns + 1
        assert turn - min(last_turns.values()) <= longest
        assert text_turns <= turn / TURNS_IN_A_ROUND


def test_a_listener_plays_chunks_back_to_back_and_resumes_after_a_gap():
    listener = Listener(arrived=0)
    assert not listener.is_playing
    deadlines = []
    for seconds, now in ((1, 5), (2, 5.5), (1, 20)):
        listener.receive(seconds, now)
        deadlines.append(listener.deadline)
    assert deadlines == [6, 8, 21]


@given(calls(), st.integers(1, 24))
def test_every_core_is_given_out_and_a_voice_with_less_sound_gets_no_fewer(waiting, cores):
    shares = share_cores(waiting, cores, NOW)
    assert set(shares) == set(waiting) and sum(shares.values()) == cores
    playing = [each for each in waiting if each.listener and each.listener.lead(NOW) > 0.1]
    for one, other in itertools.permutations(playing, 2):
        assert one.listener.deadline >= other.listener.deadline or shares[one] >= shares[other]


@pytest.mark.parametrize(
    ("waiting", "expected"),
    [
        ([ready(Listener(0))], [6]),
        ([ready(), ready(), ready()], [2, 2, 2]),
        ([ready(Listener(0)), ready()], [6, 0]),
        ([ready(Listener(0)), ready(Listener(0, NOW + 1, received=60))], [0, 6]),
        ([ready(Listener(0, NOW)), ready(since=NOW - MOST_SLACK_SECONDS)], [3, 3]),
    ],
    ids=["alone", "equals", "a first chunk", "a voice short of sound", "nothing starves"],
)
def test_the_cores_go_to_the_calls_that_cannot_wait(waiting, expected):
    shares = share_cores(waiting, 6, NOW)
    assert [shares[each] for each in waiting] == expected


@given(calls(), calls(), TURNS)
def test_a_call_that_can_join_a_running_batchs_next_step_is_never_queued_apart(waiting, others, turn):
    running = pick(others, NOW, turn)
    runner, size = running[0].call.runner, sum(each.call.item for each in running)
    for each in pick(waiting, NOW, turn + 1, [running]):
        assert each.call.runner is not runner or size + each.call.item > runner.room


@pytest.mark.parametrize(
    ("running", "queued"),
    [
        ("text", {"text", "starting", "dry", "ahead"}),
        ("ahead", {"text", "starting", "dry", "ahead"}),
        ("starting", {"starting", "dry"}),
        ("dry", {"dry"}),
    ],
)
def test_only_a_call_that_is_as_pressing_is_queued_behind_a_pressing_one(running, queued):
    def call_of(kind):
        deadline = {"starting": math.inf, "dry": NOW + 0.2, "ahead": NOW + 8}.get(kind)
        return ready(deadline and Listener(0, deadline, received=60))

    kinds = ("text", "starting", "dry", "ahead")
    assert {kind for kind in kinds if pick([call_of(kind)], NOW, 1, [[call_of(running)]])} == queued


@pytest.mark.parametrize(("depth", "is_queued"), [(-1, False), (0, True), (3, True)])
def test_a_new_voices_own_call_is_queued_unless_it_is_further_from_the_first_sound(depth, is_queued):
    voice = Listener(0)
    assert bool(pick([ready(voice, depth=depth)], NOW, 1, [[ready(voice, depth=0)]])) == is_queued
