"""Two calls on the device at once: what overlaps, what crosses to the host, and what a failure does."""

import logging
import threading
import traceback
from concurrent.futures import Future
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch

from qwen25_omni_neuron import AudioChunk, EngineError, Omni
from qwen25_omni_neuron.components.dit.context import SLOTS, ContextSlots
from qwen25_omni_neuron.engine import pipelines
from qwen25_omni_neuron.engine.sampling.sampler import Sampler
from qwen25_omni_neuron.engine.stages import token2wav
from support.builds import user
from support.measures import snr_db
from support.media import picture
from support.spying import graph_calls, is_idle, wait_until

SPEECH = {"voice": "Ethan", "seed": 0, "max_new_tokens": 6, "max_speech_tokens": 20, "speech_quality": "fast"}
PICTURE = user({"type": "image", "image": picture()})


@pytest.fixture
def omni(compiled):
    with Omni.load(compiled, preload=True, progress=False) as loaded:
        yield loaded


@contextmanager
def two_in_flight(omni, failure=None):
    """Yields a text's stream and a picture's, whose first calls are queued, and a function to let them run.

    With a `failure`, the first of those calls raises it.
    """
    released, thinker = threading.Event(), omni.engine.model.runner("thinker")
    omni.engine.model._backends["thinker"]._thread._calls.submit(released.wait)
    graph, failed = thinker.graph, Future()

    def first_fails(call):
        thinker.graph = graph
        graph(call).add_done_callback(lambda _: failed.set_exception(failure))
        return failed

    thinker.graph = first_fails if failure else graph
    try:
        text = omni.stream(user("Hi"), max_new_tokens=6)
        wait_until(lambda: omni.engine._executor.running)
        image = omni.stream(PICTURE, max_new_tokens=6)
        wait_until(lambda: len(omni.engine._executor.running) == 2)
        yield text, image, released.set
    finally:
        released.set()


def last(stream):
    return list(stream)[-1]


def test_a_second_call_is_queued_and_no_third_and_health_counts_the_wait(omni):
    with graph_calls(omni, "thinker", "vision") as calls, two_in_flight(omni) as (text, image, release):
        third = omni.stream(user("A third"), max_new_tokens=2)
        wait_until(lambda: omni.engine.health().running == 3 and omni.engine.health().busy_seconds > 0.3)
        assert [component for component, _ in calls] == ["thinker", "vision"]
        release()
        assert [len(last(each).token_ids) for each in (text, image, third)] == [6, 6, 2]
    wait_until(lambda: not omni.engine.health().busy_seconds)


def test_an_aborted_calls_slot_goes_to_a_request_that_it_cannot_harm(build, standin):
    with Omni.load(build(standin, max_num_seqs=2, buckets=None), preload=True, progress=False) as omni:
        expected = [omni.generate(each, max_new_tokens=6).token_ids for each in (PICTURE, user("Another"))]
        omni.engine.model.media_cache.clear()
        with two_in_flight(omni) as (text, image, release):
            text.close()
            heir = omni.stream(user("Another"), max_new_tokens=6)
            wait_until(lambda: heir._request.leases)
            release()
            assert [last(each).token_ids for each in (image, heir)] == expected


def test_a_failed_batch_ends_its_own_requests_and_not_the_one_behind_it(omni):
    with two_in_flight(omni, failure := ValueError("planted")) as (text, image, release):
        release()
        with pytest.raises(EngineError, match="planted") as caught:
            last(text)
        assert caught.value.__cause__ is failure
        assert last(image).token_ids == omni.generate(PICTURE, max_new_tokens=6).token_ids


def test_a_dead_device_stops_the_engine_though_the_call_that_found_it_was_aborted(omni):
    with two_in_flight(omni, EngineError("It is gone.", code="rank_died")) as (text, image, release):
        text.close()
        wait_until(lambda: omni.engine.health().running == 1)
        release()
        with pytest.raises(EngineError, match="It is gone"):
            last(image)


def planted(*_):
    raise KeyError(" ".join(["a", "private", "prompt"]))


@pytest.mark.parametrize(("owner", "name"), [(Sampler, "__call__"), (pipelines, "count_usage")])
def test_a_fault_in_a_stage_or_a_result_reaches_the_caller_and_the_log_with_its_place(
    omni, caplog, owner, name
):
    with (
        patch.object(owner, name, planted),
        caplog.at_level(logging.ERROR),
        pytest.raises(EngineError) as caught,
    ):
        omni.generate(user("Hi"), max_new_tokens=2)
    assert "in planted" in "".join(traceback.format_exception(caught.value.__cause__))
    assert "in planted" in caplog.text and "a private prompt" not in caplog.text
    assert len(omni.generate(user("Hi"), max_new_tokens=2).token_ids) == 2


@contextmanager
def calls_of(omni, component):
    calls, runner = [], omni.engine.model.runner(component)
    graph = runner.graph
    with patch.object(runner, "graph", lambda call: (calls.append(call), graph(call))[1]):
        yield calls


def test_a_call_asks_only_for_the_rows_that_its_request_uses(omni):
    with calls_of(omni, "thinker") as calls:
        reply = omni.generate(user("~" * 100), max_new_tokens=2)
        *early, last_chunk, step = (call.rows for call in calls)
        assert (set(early), last_chunk, step) == ({(0, 0)}, (1, 0), (1, 0))
        calls.clear()
        reply = omni.generate(user("^" * 100), **SPEECH)
    assert sum(call.rows[1] for call in calls) == reply.usage.prompt_tokens + len(reply.token_ids) - 1


def test_a_follow_up_leaves_its_earlier_states_where_they_are(omni):
    first = user("~" * 300)
    opening = omni.generate(first, **SPEECH)
    follow_up = [*first, {"role": "assistant", "content": opening.text}, *user("And?")]
    width, sizes, cat = omni.engine.model.config.thinker.hidden_size, [], torch.cat

    def measured(*arguments, **options):
        joined = cat(*arguments, **options)
        sizes.extend([len(joined)] * (joined.shape[1:] == (width,)))
        return joined

    with patch.object(torch, "cat", measured):
        usage = omni.generate(follow_up, **SPEECH).usage
    assert usage.prompt_tokens_details.cached_tokens > 300
    assert max(sizes) == usage.prompt_tokens - opening.usage.prompt_tokens + 2


@pytest.mark.parametrize("quality", ["fast", "live"])
def test_a_paused_stream_gives_up_its_left_context_and_goes_on_as_if_it_had_not(omni, monkeypatch, quality):
    options = SPEECH | {"max_speech_tokens": 150, "speech_quality": quality}
    expected, dit = last(omni.stream(user("Hi"), **options)), omni.engine.model.runner("dit")
    assert len(dit.context_slots.empty) == SLOTS
    monkeypatch.setattr(dit, "context_slots", ContextSlots(1))
    monkeypatch.setattr(token2wav, "MAX_UNREAD_SECONDS", 1.2)
    unread = omni.stream(user("Hi"), **options)
    wait_until(lambda: unread._request.slot_freed and dit.context_slots.paused and unread._request.audio)
    others = [omni.stream(user(text), exact_speech=True, **SPEECH) for text in ("One", "Two")]
    assert all(len(last(each).audio) for each in others)
    *events, reply = unread
    assert snr_db(reply.audio, expected.audio) > 100
    assert np.array_equal(np.concatenate([e.audio for e in events if isinstance(e, AudioChunk)]), reply.audio)
    assert (dit.context_slots.empty, dit.context_slots.paused) == ([0], [])


def test_an_aborted_stream_frees_its_left_context(omni):
    slots = omni.engine.model.runner("dit").context_slots
    with omni.stream(user("Hi"), **SPEECH | {"max_speech_tokens": 4000}) as stream:
        next(event for event in stream if isinstance(event, AudioChunk))
        assert len(slots.empty) == SLOTS - 1
    wait_until(lambda: is_idle(omni))
    assert len(slots.empty) == SLOTS
