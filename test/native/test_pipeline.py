"""The whole model as four `neuron-native` ranks on the SDK's double, against one `cpu` rank.

Tracing is slow, so all share one load: of a moved, read-only folder, with a fine-tune's weights.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from qwen25_omni_neuron import AudioChunk, Omni, compile_model
from qwen25_omni_neuron.components.settings import COMPONENTS
from qwen25_omni_neuron.standin import write_standin
from support.builds import CONTEXT, TALKER_CONTEXT, user
from support.measures import snr_db
from support.media import picture, sound, write_video
from support.native_double import installed
from support.scoring import TOLERANCE
from support.spying import graph_calls

BUILD = {
    "dtype": "float32",
    "max_model_len": CONTEXT,
    "max_num_seqs": 2,
    "kv_cache_tokens": 2 * CONTEXT,
    "progress": False,
    "buckets": {
        "thinker_prefill": [(64, CONTEXT)],
        "thinker_decode": [(1, 128), (2, CONTEXT)],
        "talker_prefill": [(128, TALKER_CONTEXT)],
        "talker_decode": [(2, TALKER_CONTEXT)],
        "talker_steps": [(1, CONTEXT)],
        "vision": [1536],
        "audio": [2],
        "dit": [4],
        "dit_steps": [(2, 3)],
    },
}
TEXT = {"max_new_tokens": 8}
SPEECH = TEXT | {"voice": "Ethan", "speech_quality": "fast", "max_speech_tokens": 54, "seed": 3}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def keys(events):
    return {event["key"] for event in events}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("native")
    write_standin(root / "base", layers=2)
    write_standin(root / "tuned", layers=2, seed=1)
    return root


@pytest.fixture(scope="module")
def requests(root):
    video = {"type": "video", "video": str(write_video(root / "clip.mp4", 2.0, sound_seconds=1.5))}
    return {
        "text": (user("Hi"), TEXT),
        "sampled text": (user("Tell me more. " * 9), TEXT | {"temperature": 1, "seed": 5}),
        "image": (user({"type": "image", "image": picture()}, "What is this?"), TEXT),
        "audio": (user({"type": "audio", "audio": sound(4.5)}), TEXT),
        "video": (user(video), TEXT | {"use_audio_in_video": True}),
        "speech": (user("Say something."), SPEECH),
        "short speech": (user("And now?"), SPEECH | {"voice": "Chelsie", "max_speech_tokens": 20}),
    }


@pytest.fixture(scope="module")
def cpu(root):
    folder = compile_model(root / "base", root / "cpu", backend="cpu", **BUILD)
    with Omni.load(folder, weights=root / "tuned", progress=False) as omni:
        yield omni


@pytest.fixture(scope="module")
def expected(cpu, requests):
    return {name: cpu.generate(messages, **options) for name, (messages, options) in requests.items()}


@pytest.fixture(scope="module")
def native(root, requests):
    """The model once it has loaded. All but the Thinker were loaded by requests, while the Thinker ran."""
    with installed(root / "builder") as builder:
        compile_model(root / "base", root / "built", backend="neuron-native", **BUILD)
    folder = (root / "built").rename(root / "moved")
    for path in [folder, *folder.rglob("*")]:
        path.chmod(path.stat().st_mode & ~0o222)
    files = contents(folder)
    with (
        installed(root / "server") as sdk,
        Omni.load(folder, weights=root / "tuned", chips=1, progress=False) as omni,
    ):
        assert set(omni.engine.model._loads) == {"thinker"}
        first, meanwhile = answer_beside_chatter(omni, requests)
        sdk.order(warmed_up=True)
        yield SimpleNamespace(
            omni=omni, sdk=sdk, builder=builder, folder=folder, files=files, first=first, meanwhile=meanwhile
        )
        assert builder.events("refusal") + sdk.events("refusal") == []


def answer_together(omni, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = pool.map(lambda request: omni.generate(request[0], **request[1]), requests.values())
        return dict(zip(requests, replies, strict=True))


def answer_beside_chatter(omni, requests):
    """Returns the replies, and those to the text request that another thread repeated until they came."""
    done, (messages, options) = threading.Event(), requests["text"]

    def chatter():
        replies = []
        while not done.wait(1 if replies else 0):
            replies.append(omni.generate(messages, **options))
        return replies

    with ThreadPoolExecutor(1) as pool:
        meanwhile = pool.submit(chatter)
        try:
            replies = answer_together(omni, requests)
        finally:
            done.set()
        return replies, meanwhile.result()


def assert_same(reply, expected):
    assert (reply.token_ids, reply.text, reply.codes) == (expected.token_ids, expected.text, expected.codes)
    if expected.audio is not None:
        assert snr_db(reply.audio, expected.audio) >= 60


def test_a_score_equals_cpus(native, cpu):
    (ours,), (expected,) = (each.score(user("Hi"), ["It is about a parcel."]) for each in (native.omni, cpu))
    assert ours.logprob == pytest.approx(expected.logprob, abs=TOLERANCE)


def test_each_kind_of_request_equals_cpu(native, requests, expected):
    assert len({tuple(reply.token_ids) for reply in expected.values()}) == len(requests)
    for name, (messages, options) in requests.items():
        assert_same(native.omni.generate(messages, **options), expected[name])


def test_streamed_speech_equals_cpu(native, cpu):
    *events, reply = native.omni.stream(user("Go on."), **SPEECH)
    assert_same(reply, list(cpu.stream(user("Go on."), **SPEECH))[-1])
    chunks = [event.audio for event in events if isinstance(event, AudioChunk)]
    assert len(chunks) > 1 and np.array_equal(np.concatenate(chunks), reply.audio)


def test_components_that_load_late_disturb_no_reply(native, expected):
    for name, reply in native.first.items():
        assert_same(reply, expected[name])
    assert len(native.meanwhile) > 1
    for reply in native.meanwhile:
        assert_same(reply, expected["text"])


def test_nothing_recompiles_during_a_mixed_load_that_calls_every_graph(native, requests, expected):
    traced = len(native.sdk.events("trace"))
    native.omni.engine.model.media_cache.clear()
    with graph_calls(native.omni, *COMPONENTS) as calls:
        for name, reply in answer_together(native.omni, requests).items():
            assert_same(reply, expected[name])
        # Which graph a crowd gets depends on timing, so these run alone.
        list(native.omni.stream(user({"type": "image", "image": picture(seed=1)}), **SPEECH))
        native.omni.generate(user({"type": "audio", "audio": sound(seed=1)}), **TEXT)
    assert len(set(calls)) == sum(map(len, BUILD["buckets"].values())), sorted(set(calls))
    assert len(native.sdk.events("trace")) == traced


def test_a_slow_rank_is_not_overtaken(native, requests, expected):
    native.sdk.order(warmed_up=True, lag=0.01)
    replies = answer_together(native.omni, {name: requests[name] for name in ("text", "short speech")})
    native.sdk.order(warmed_up=True)
    for name, reply in replies.items():
        assert_same(reply, expected[name])


def test_a_moved_read_only_folder_loads_with_no_miss_and_no_lowering(native):
    compiled = keys(native.builder.events("miss"))
    assert native.sdk.events("miss") == [] and keys(native.sdk.events("hit")) == compiled
    assert native.builder.events("lowering") and native.sdk.events("lowering") == []
    assert contents(native.folder) == native.files
    entries = list(native.folder.rglob("*.neff"))
    assert {entry.stem for entry in entries} == compiled
    assert all(entry.stat().st_mode & 0o044 for entry in entries), "another user could not read them"


def test_the_fine_tune_is_what_answers(native, root, requests):
    messages, options = requests["text"]
    with Omni.load(
        compile_model(root / "base", root / "cpu", backend="cpu", **BUILD), progress=False
    ) as base:
        assert base.generate(messages, **options).token_ids != native.first["text"].token_ids


def test_four_processes_serve_all_components_on_the_chosen_chip(native):
    starts = native.sdk.events("start")
    assert sorted((start["rank"], start["core"]) for start in starts) == [(0, 4), (1, 5), (2, 6), (3, 7)]
    assert len({start["pid"] for start in starts}) == 4
