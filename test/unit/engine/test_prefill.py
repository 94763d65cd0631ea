"""Prompts that are computed in the background, before their replies are asked for."""

import queue
import threading
from unittest.mock import patch

import pytest
import torch

from qwen25_omni_neuron import Omni
from qwen25_omni_neuron.engine import pipelines
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.request import ADMITTED, Request
from support.builds import CONTEXT, user
from support.media import sound
from support.spying import graph_calls, wait_until

SPEECH = {"voice": "Ethan", "seed": 0, "max_new_tokens": 3, "max_speech_tokens": 4, "speech_quality": "fast"}


@pytest.fixture
def omni(compiled):
    with Omni.load(compiled, progress=False, preload=True) as loaded:
        yield loaded


def start_prefill(omni, messages, **options):
    """Returns the request, and a function that waits for its end."""
    events, checked = queue.SimpleQueue(), Options(**options)
    pipelines.prefill(
        request := Request(events.put), omni.engine.model, omni._prompt(messages, checked), checked
    )
    omni.engine.submit(request)
    assert events.get(timeout=120) is ADMITTED
    return request, lambda: events.get(timeout=120)


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def test_a_reply_finds_its_prompt_in_both_caches_and_is_as_it_would_be_cold(omni):
    messages = user("~" * 200, {"audio": sound(3)})
    _, end = start_prefill(omni, messages, **SPEECH)
    assert end() is None
    with graph_calls(omni, "audio", "talker") as calls:
        warm = omni.generate(messages, **SPEECH)
    cold = omni.generate(messages, cache_salt="new", **SPEECH)
    assert (cached(warm), warm.token_ids, warm.codes) == (
        warm.usage.prompt_tokens - 1,
        cold.token_ids,
        cold.codes,
    )
    assert [name for name, bucket in calls if "decode" not in bucket and "steps" not in bucket] == ["talker"]


def test_a_clip_that_has_grown_reuses_its_chunks_and_a_changed_one_is_encoded_again(omni):
    clip = sound(7)
    clip[:800] *= 2
    changed = clip.copy()
    changed[40_000:41_000] = 0
    with graph_calls(omni, "audio") as calls:
        omni.encode({"audio": clip[:70_000]})
        for samples, buckets in ((clip, ["chunks_2"]), (changed, ["chunks_1"])):
            calls.clear()
            warm = omni.encode({"audio": samples}).tensors["audio"]
            assert [bucket for _, bucket in calls] == buckets
    omni.engine.model.media_cache.clear()
    torch.testing.assert_close(warm, omni.encode({"audio": changed}).tensors["audio"])


def test_a_request_that_needs_its_blocks_ends_it_and_its_finished_chunks_stay(build, standin):
    messages, reached, released = user("~" * 900), threading.Event(), threading.Event()

    def hold_the_fifth(*_):
        if len(calls) == 4:
            reached.set()
            released.wait(120)

    with Omni.load(build(standin, kv_cache_tokens=CONTEXT), progress=False) as omni:
        with graph_calls(omni, "thinker", before=hold_the_fifth) as calls:
            _, end = start_prefill(omni, messages)
            wait_until(reached.is_set)
            assert omni.engine.health().running == 0
            stream = omni.stream(user("^" * 200), max_new_tokens=400)
            released.set()
            assert end() is None
            list(stream)
        assert cached(omni.generate(messages, max_new_tokens=1)) == 256


def test_rows_that_turn_to_nan_are_not_kept(omni):
    messages, thinker = user("~" * 300), omni.engine.model.runner("thinker")
    with patch.object(thinker, "embed", lambda ids, embed=thinker.embed: embed(ids) * torch.inf):
        _, end = start_prefill(omni, messages)
        assert end() is None
    assert cached(omni.generate(messages, max_new_tokens=1)) == 0
