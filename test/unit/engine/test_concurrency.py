"""Several requests at once: batched, fair, and each as if it were alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qwen25_omni_neuron import EngineError, Omni
from qwen25_omni_neuron.engine.sampling.sampler import Sampler
from support.builds import user
from support.measures import relative_error
from support.media import picture, sound
from support.spying import graph_calls

SPEECH = {"voice": "Ethan", "max_speech_tokens": 20, "speech_quality": "fast"}


@pytest.fixture
def omni(compiled):
    with Omni.load(compiled, preload=True, progress=False) as loaded:
        yield loaded


def run_together(omni, requests, *components):
    """Holds the first graph call until all are submitted. Returns the streams, and the calls' list."""
    submitted = threading.Event()
    with graph_calls(omni, *components, before=lambda *_: submitted.wait()) as calls:
        streams = [omni.stream(messages, **options) for messages, options in requests]
        submitted.set()
        with ThreadPoolExecutor(len(streams)) as pool:
            return [pool.submit(lambda events: list(events)[-1], events) for events in streams], calls


def test_each_reply_is_what_it_gets_alone(omni):
    media = [{"type": "image", "image": picture()}, {"type": "audio", "audio": sound()}, "x" * 400]
    requests = [
        (
            user(media[seed % 3], f"Question {seed}"),
            {
                "seed": seed,
                "temperature": seed % 2,
                "max_new_tokens": 9 + 3 * seed,
                **(SPEECH if seed != 3 else {}),
            },
        )
        for seed in range(7)
    ]
    with graph_calls(omni, "thinker", "talker") as calls, ThreadPoolExecutor(7) as pool:
        together = list(pool.map(lambda request: omni.generate(request[0], **request[1]), requests))
    assert {component for component, bucket in calls if bucket.startswith("decode_4")} == {
        "thinker",
        "talker",
    }
    for (messages, options), reply in zip(requests, together, strict=True):
        alone = omni.generate(messages, **options)
        assert (reply.token_ids, reply.codes) == (alone.token_ids, alone.codes)
        assert np.array_equal(reply.audio, alone.audio)


def test_four_requests_share_their_decode_steps_and_a_fifth_waits(omni):
    replies, calls = run_together(
        omni, [(user(str(each)), {"max_new_tokens": 30}) for each in range(5)], "thinker"
    )
    assert [len(reply.result().token_ids) for reply in replies] == [30] * 5
    assert 2 * 29 <= sum(bucket.startswith("decode") for _, bucket in calls) <= 2 * 29 + 8


def test_decoding_goes_on_between_the_chunks_of_a_long_prefill(omni):
    requests = [(user("Hi"), {"max_new_tokens": 40}), (user("~" * 600), {"max_new_tokens": 1})]
    replies, calls = run_together(omni, requests, "thinker")
    order = "".join("p" if bucket.startswith("prefill") else "d" for _, bucket in calls)
    assert "pdpdpdpdpd" in order
    assert replies[0].result().token_ids == omni.generate(user("Hi"), max_new_tokens=40).token_ids


def test_one_failure_leaves_the_others_whole(omni, monkeypatch):
    expected = omni.generate(user("Hi"), max_new_tokens=12, seed=0, **SPEECH)

    def fail(*_):
        raise RuntimeError("planted")

    sample = Sampler.__call__
    monkeypatch.setattr(
        Sampler, "__call__", lambda self, *given: fail() if self._top_k == 7 else sample(self, *given)
    )
    requests = [
        (user("Hi"), {"max_new_tokens": 12, "seed": 0, **SPEECH}),
        (user("Ho"), {"temperature": 1, "top_k": 7}),
    ]
    (whole, failed), _ = run_together(omni, requests, "thinker")
    with pytest.raises(EngineError, match="planted"):
        failed.result()
    assert (whole.result().token_ids, whole.result().codes) == (expected.token_ids, expected.codes)
    assert [each["in_use"] for each in omni.engine.cache_usage().values()] == [0, 0]


def test_closing_ends_running_and_waiting_requests_with_an_error(omni):
    streams = [omni.stream(user("Hi"), max_new_tokens=900) for _ in range(6)]
    omni.close()
    for events in streams:
        with pytest.raises(EngineError, match="closed"):
            list(events)


@pytest.mark.parametrize(
    ("encoder", "items"),
    [
        ("vision", [{"image": picture(56, 84, seed)} for seed in range(3)]),
        ("audio", [{"audio": sound(0.5 + seed / 3, seed=seed)} for seed in range(3)]),
    ],
)
def test_small_media_of_several_requests_share_an_encoder_call(build, standin, encoder, items):
    folder = build(standin, buckets={"audio": [4], "vision": [256]}, components=["thinker", encoder])
    with Omni.load(folder, preload=True, progress=False) as omni:
        requests = [(user(item), {"max_new_tokens": 1}) for item in ("Holds the engine", *items)]
        _, calls = run_together(omni, requests, "thinker", encoder)
        assert [component for component, _ in calls].count(encoder) < 3
        shared = [omni.encode(item).tensors[encoder] for item in items]  # from the cache
        omni.engine.model.media_cache.clear()
        for item, rows in zip(items, shared, strict=True):
            assert relative_error(rows, omni.encode(item).tensors[encoder]) < 2e-6
