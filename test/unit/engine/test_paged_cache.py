"""Many conversations in one pool: what is reused, who waits, and what nobody may learn or spoil."""

import threading
from unittest.mock import patch

import numpy as np
import pytest
import torch

from qwen25_omni_neuron import EngineError, InputError, Omni
from qwen25_omni_neuron.backends.cpu.rank import CpuRank
from support.builds import CONTEXT, user
from support.media import picture
from support.runners import PRIMITIVES
from support.spying import graph_calls, is_idle, wait_until

SPEECH = {"voice": "Ethan", "seed": 0, "max_speech_tokens": 4, "speech_quality": "fast"}
SYSTEM = {"role": "system", "content": "~" * 300}  # two whole blocks, and part of a third
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "^" * 30}}]


@pytest.fixture
def omni(compiled):
    with Omni.load(compiled, progress=False) as loaded:
        yield loaded


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def follow(messages, reply):
    return [*messages, {"role": "assistant", "content": reply.text}, *user("And then?")]


def test_more_speakers_than_slots_resume_in_both_decoders_and_say_what_they_would_cold(omni):
    chats = [user(letter * 150) for letter in "~^`|{}"]
    openings = omni.generate_batch(chats, max_new_tokens=3, **SPEECH)
    for chat, opening in zip(chats, openings, strict=True):
        with graph_calls(omni, "talker") as calls:
            warm = omni.generate(follow(chat, opening), max_new_tokens=3, **SPEECH)
        assert cached(warm) >= opening.usage.prompt_tokens
        assert sum(bucket.startswith("prefill") for _, bucket in calls) == 1
    cold = omni.generate(follow(chat, opening), max_new_tokens=3, cache_salt="new", **SPEECH)
    assert (cached(cold), cold.token_ids, cold.codes) == (0, warm.token_ids, warm.codes)


def test_transcripts_and_texts_read_aloud_leave_nothing(omni):
    omni.transcribe(np.random.default_rng(0).uniform(-0.5, 0.5, 8000))
    omni.speak("~" * 200, max_speech_tokens=2, speech_quality="fast")
    wait_until(lambda: is_idle(omni))
    assert [(each["in_use"], each["cached"]) for each in omni.engine.cache_usage().values()] == [(0, 0)] * 2
    assert not omni.engine.model.media_cache


@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key", "cache_salt"])
def test_another_user_shares_only_the_system_prompt_and_the_tools(omni, field):
    secret = [SYSTEM, *user({"type": "image", "image": picture()}, "`" * 150)]
    options = {"max_new_tokens": 1, "tools": TOOLS}
    first = omni.generate(secret, **options, **{field: "ada"})
    system = omni.count([SYSTEM, *user("")], tools=TOOLS).prompt_tokens
    for name in ("bob", None):
        with graph_calls(omni, "vision") as encodings:
            guess = omni.generate(follow(secret, first), **options, **{field: name})
        assert cached(guess) == (0 if field == "cache_salt" else system // 128 * 128) and encodings
    assert system >= 3 * 128
    assert (
        cached(omni.generate(follow(secret, first), **options, **{field: "ada"})) == first.usage.prompt_tokens
    )


@pytest.mark.parametrize("name", [7, "x" * 4097])
def test_a_name_is_a_string_of_a_limited_length(omni, name):
    with pytest.raises(InputError, match="user must be a string of up to 4,096"):
        omni.generate(user("Hi"), user=name)


def test_a_full_pool_makes_requests_wait_in_order_and_fails_none(build, standin, omni):
    chats = [user("~" * 600), user("^" * 600), user("Hi")]
    requests = list(zip(chats[1:], ({}, SPEECH), strict=True))  # the last is of another kind, and would fit
    options = {"max_new_tokens": 150, "ignore_eos": True}
    expected = [omni.generate(chat, **options, **more).token_ids for chat, more in requests]
    with Omni.load(build(standin, kv_cache_tokens=CONTEXT), preload=True, progress=False) as small:
        seen, released = [], threading.Event()
        small.engine.model._backends["thinker"]._thread._calls.submit(released.wait)
        first = small.stream(chats[0], max_new_tokens=350, ignore_eos=True)
        with graph_calls(small, "thinker", before=lambda *_: seen.append(small.engine.health())):
            later = [small.stream(chat, **options, **more) for chat, more in requests]
            released.set()
            assert len(list(first)[-1].token_ids) == 350
            assert [list(each)[-1].token_ids for each in later] == expected
    assert (1, 2) in {(health.running, health.waiting) for health in seen}


@pytest.mark.parametrize("form", PRIMITIVES)
def test_an_infinite_embedding_fails_its_own_request_and_no_other(compiled, omni, form):
    good = [[SYSTEM, *user("Hi")], user("Hi")]
    expected = [omni.generate(each, max_new_tokens=4, **SPEECH) for each in good]
    with patch.object(CpuRank, "swap", staticmethod(PRIMITIVES[form])), Omni.load(compiled) as tested:
        spoil = lambda _, bucket, inputs: inputs[0][0, -1].fill_(torch.inf)  # noqa: E731
        # Each call's last row, which spoils the rows before it too: those of the shared system prompt.
        with graph_calls(tested, "thinker", before=spoil), pytest.raises(EngineError, match="not finite"):
            tested.generate([SYSTEM, *user("~" * 500)], max_new_tokens=4, **SPEECH)
        for each, reply in zip(good, expected, strict=True):
            ours = tested.generate(each, max_new_tokens=4, **SPEECH)
            assert (cached(ours), ours.token_ids, ours.codes) == (0, reply.token_ids, reply.codes)


def test_in_bfloat16_a_repeated_request_makes_its_last_calls_again_and_rounds_alike(build, standin):
    options = {"max_new_tokens": 3, "logprobs": True, **SPEECH}
    with Omni.load(build(standin, dtype="bfloat16"), progress=False) as omni:
        first, again = (omni.generate(user("~" * 300), **options) for _ in range(2))
    assert (cached(again), again.logprobs, again.codes) == (256, first.logprobs, first.codes)
