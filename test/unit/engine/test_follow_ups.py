"""The two caches that outlive a request: a conversation's rows, and encoded media."""

import numpy as np
import pytest

from qwen25_omni_neuron import Omni
from qwen25_omni_neuron.engine import model
from support.builds import user
from support.media import picture, write_picture, write_video
from support.spying import graph_calls

SPEECH = {"voice": "Ethan", "seed": 0, "max_speech_tokens": 8, "speech_quality": "fast"}


@pytest.fixture
def load(compiled):
    return lambda: Omni.load(compiled, progress=False)


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def follow(messages, reply):
    return [*messages, {"role": "assistant", "content": reply.text}, *user("And then?")]


@pytest.mark.parametrize("spoken", [(True, True), (False, True), (True, False)])
def test_a_follow_up_resumes_and_equals_a_cold_start(load, tmp_path, spoken):
    # Longer than its sound, so the reply's positions differ from those it has in the next prompt.
    video = {"type": "video", "video": write_video(tmp_path / "a.mp4", 4.0, sound_seconds=2.2)}
    first = [{"role": "system", "content": "Be brief."}, *user(video, "What is this?")]
    options = {"max_new_tokens": 5, "use_audio_in_video": True, "exact_prompt": True}
    one, two = (options | (SPEECH if each else {}) for each in spoken)
    with load() as omni:
        opening = omni.generate(first, **one)
        omni.generate(user("Something else"), max_new_tokens=3)
        with graph_calls(omni, "vision", "audio", "thinker", "talker") as calls:
            warm = omni.generate(follow(first, opening), **two)
    with load() as omni:
        cold = omni.generate(follow(first, opening), **two)
    speaks_after_text = spoken == (False, True)  # a text reply leaves no states for the Talker
    assert (cached(cold), cached(warm)) == (0, 0 if speaks_after_text else opening.usage.prompt_tokens)
    assert (warm.token_ids, warm.codes) == (cold.token_ids, cold.codes)
    assert np.array_equal(warm.audio, cold.audio)
    prefills = [component for component, bucket in calls if not bucket.startswith("decode")]
    assert set(prefills) <= {"thinker", "talker"}
    assert prefills.count("talker") == {(True, True): 1, (False, True): 6, (True, False): 0}[spoken]


def test_a_follow_up_reuses_the_replys_rows_too(trained_standin, build):
    first = [{"role": "user", "content": "Name a colour."}]
    folder = build(trained_standin)
    with Omni.load(folder, progress=False) as omni:
        opening = omni.generate(first, max_new_tokens=6)
        warm = omni.generate(follow(first, opening), max_new_tokens=6)
        again = omni.generate(follow(first, opening), max_new_tokens=6)
    assert cached(warm) == opening.usage.total_tokens - 1
    assert (cached(again), again.text) == (warm.usage.prompt_tokens - 1, warm.text)


def test_another_question_about_the_same_picture_skips_the_encoder(load, tmp_path):
    image = {"type": "image", "image": write_picture(tmp_path / "a.png")}
    with load() as omni, graph_calls(omni, "vision") as calls:
        omni.generate(user(image, "One"), max_new_tokens=1)
        omni.generate(
            user("Two", {"type": "image", "image": write_picture(tmp_path / "b.png")}), max_new_tokens=1
        )
    assert len(calls) == 1


def test_a_file_rewritten_under_its_name_is_another_input(load, tmp_path):
    """And the two videos have one sound track."""
    messages = user({"type": "video", "video": tmp_path / "a.mp4"})
    options = {"max_new_tokens": 6, "use_audio_in_video": True}
    with load() as omni:
        write_video(tmp_path / "a.mp4", sound_seconds=1, seed=0, sound_seed=0)
        before = omni.generate(messages, **options)
        write_video(tmp_path / "a.mp4", sound_seconds=1, seed=1, sound_seed=0)
        with graph_calls(omni, "vision", "audio") as calls:
            after = omni.generate(messages, **options)
    with load() as omni:
        assert after.token_ids == omni.generate(messages, **options).token_ids != before.token_ids
    assert {component for component, _ in calls} == {"vision"}


def test_rows_that_a_text_request_has_taken_over_keep_their_states(build, standin):
    def ask(omni, topic, **options):
        messages = [{"role": "system", "content": "Be brief."}, *user(topic * 150)]
        return omni.generate(messages, max_new_tokens=4, **options)

    folder = build(standin, max_num_seqs=1, buckets=None)
    with Omni.load(folder, progress=False) as omni:
        expected = ask(omni, "~~~~~", **SPEECH)
        ask(omni, "^^^^^", **SPEECH)
        ask(omni, "~~~~~")
        reply = ask(omni, "~~~~~", **SPEECH)
    assert (cached(reply), reply.codes) == (reply.usage.prompt_tokens - 1, expected.codes)


def test_the_media_cache_is_bounded_and_keeps_the_recent(load, monkeypatch):
    monkeypatch.setattr(model, "MEDIA_CACHE_BYTES", 2 * 12 * 448 * 4)  # two pictures of 12 tokens
    pictures = {"a": picture(), "b": picture(seed=1), "c": picture(seed=2), "H": picture(224, 168)}
    with load() as omni, graph_calls(omni, "vision") as calls:
        encoded = ""
        for name in "abacHacb":
            calls.clear()
            omni.encode({"image": pictures[name]})
            encoded += name * len(calls)
    assert encoded == "abcHb"


def test_conversations_with_one_long_system_prompt_each_resume(load):
    system = {"role": "system", "content": "Be brief, and be kind to all. " * 12}
    chats = [[system, *user(topic)] for topic in ("Ducks?", "Swans?")]
    with load() as omni:
        openings = [omni.generate(chat, max_new_tokens=1) for chat in chats]
        for chat, opening in zip(chats, openings, strict=True):
            assert opening.usage.prompt_tokens > 3 * 64
            assert (
                cached(omni.generate(follow(chat, opening), max_new_tokens=1)) >= opening.usage.prompt_tokens
            )
