"""`score` and `continue_final_message`, against transformers."""

import asyncio
import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron import AsyncOmni, EngineError, InputError, Omni
from qwen25_omni_neuron.engine import pipelines
from qwen25_omni_neuron.engine.sampling.logprobs import probabilities
from support.builds import CONTEXT, SMALL, user
from support.media import picture, write_picture, write_video, write_wav
from support.scoring import TOLERANCE, choice_logprob
from support.spying import graph_calls

# One token, a few that take decode steps, and enough for two chunks that cross into another block.
CHOICES = ["a", "no", "shipping", "运费", "It is about a parcel that never came. " * 4]


@pytest.fixture(scope="module")
def conversations(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    image = {"type": "image", "image": str(write_picture(folder / "a.png", 196, 140))}
    audio = {"type": "audio", "audio": str(write_wav(folder / "a.wav", 2.5))}
    video = {"type": "video", "video": str(write_video(folder / "a.mp4", 4.0, sound_seconds=2.2))}
    return {
        "text": user("Which is it? " * 30),
        "picture and sound": user(image, audio, "Which?"),
        "video": user(video),
    }


def logprobs(scores):
    return [each.logprob for each in scores]


@pytest.mark.parametrize("name", ["text", "picture and sound", "video"])
def test_scores_equal_transformers_with_and_without_the_cache(omni, reference, conversations, name):
    messages, hears = conversations[name], name == "video"
    expected = [choice_logprob(reference, messages, each, hears) for each in CHOICES]
    first = omni.score(messages, CHOICES, use_audio_in_video=hears)
    again = omni.score(messages, CHOICES[::-1], use_audio_in_video=hears)
    assert [each.choice for each in first] == CHOICES
    assert logprobs(first) == pytest.approx(expected, rel=1e-6, abs=TOLERANCE)
    assert logprobs(again)[::-1] == pytest.approx(expected, rel=1e-6, abs=TOLERANCE)
    assert [each.probability for each in first] == pytest.approx(
        torch.tensor(expected).softmax(0).tolist(), abs=1e-5
    )
    assert first.best.choice == CHOICES[np.argmax(expected)]
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert again.usage.prompt_tokens_details.cached_tokens == again.usage.prompt_tokens - 1


def test_the_messages_are_computed_once(omni):
    def calls_for(choices, salt):
        with graph_calls(omni, "thinker", "vision") as calls:
            omni.score(user({"image": picture()}, "Which? " * 20), choices, cache_salt=salt)
        return calls

    for_one, for_many = calls_for(["a"], "one"), calls_for([*"abcdefgh", "It is about a parcel."], "many")
    assert "vision" in dict(for_one) and for_many[:-1] == for_one
    assert for_many[-1][1].startswith("scores_")


def test_a_build_without_the_optional_graphs_gives_the_same_scores(omni, build, standin):
    folder = build(standin, components=["thinker"], buckets=SMALL["buckets"] | {"thinker_scores": []})
    with Omni.load(folder, progress=False) as plain:
        scores = plain.score(user("Hi"), CHOICES)
    assert logprobs(scores) == pytest.approx(
        logprobs(omni.score(user("Hi"), CHOICES)), rel=1e-6, abs=TOLERANCE
    )


def test_choices_leave_nothing_that_a_reply_could_reuse(omni, reference):
    messages = user("Is it late?")
    omni.score(messages, CHOICES)
    turns = [*messages, {"role": "assistant", "content": "It is about a parcel"}, *user("Why?")]
    for each in (turns, messages):
        assert omni.generate(each, max_new_tokens=6).token_ids == reference.tokens(each, 6)


def test_requests_that_run_together_score_as_they_do_alone(omni):
    asked = [user(f"Question {number}. " * (1 + 9 * number)) for number in range(6)]
    alone = [logprobs(omni.score(each, CHOICES, cache_salt="alone")) for each in asked]
    with ThreadPoolExecutor(len(asked)) as pool:
        together = list(pool.map(lambda each: logprobs(omni.score(each, CHOICES)), asked))
    assert np.allclose(together, alone, rtol=1e-6, atol=TOLERANCE)


def test_async_omni_has_it(omni, compiled):
    async def use():
        async with await AsyncOmni.load(compiled, progress=False) as other:
            return await other.score(user("Hello"), CHOICES)

    assert asyncio.run(use()) == omni.score(user("Hello"), CHOICES, cache_salt="fresh")


def test_a_choice_that_extends_another_can_win():
    """The model writes 10 nine times in ten, so nearly every reply starts with 1."""
    assert probabilities([[1], [1, 0], [2]], np.log([0.95, 0.9, 0.05])) == pytest.approx([0.05, 0.9, 0.05])


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=3), min_size=1, unique_by=tuple),
    st.integers(0, 99),
)
def test_each_reply_counts_for_the_longest_choice_that_it_starts_with(choices, seed):
    replies = list(map(list, itertools.product(range(3), repeat=3)))
    chances = np.random.default_rng(seed).dirichlet(np.ones(len(replies)))
    starts = np.array([[reply[: len(each)] == each for each in choices] for reply in replies])
    longest = (starts * list(map(len, choices))).argmax(1)
    own = np.bincount(longest, chances * starts.any(1), len(choices))
    far_below = np.log(chances @ starts) - 5000
    assert probabilities(choices, far_below) == pytest.approx(own / own.sum(), abs=1e-9)


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        ("yes", "list of texts"),
        ([], "list of texts"),
        ({"yes"}, "list of texts"),
        (["yes", ""], r"choices\[1\] must be a text"),
        (["yes", 1], r"choices\[1\] must be a text"),
        (["\ud800"], "valid Unicode"),
        (["yes", "no", "yes"], r"choices\[2\] repeats choices\[0\]"),
        (list(map(str, range(1025))), "limit is 1,024"),
        (["a" * 2**17, "b"], "limit is 131,072"),
        (["a", "b " * CONTEXT], "longest choice needs .* Shorten the prompt or the choices"),
    ],
    ids=lambda value: str(value)[:20].encode(errors="replace").decode(),
)
def test_bad_choices_are_refused(omni, choices, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        omni.score(user("Hi"), choices)
    assert refusal.value.option == "choices"


def test_an_option_that_would_have_no_effect_is_refused(omni):
    with pytest.raises(InputError, match="temperature"):
        omni.score(user("Hi"), ["a"], temperature=1)


def test_what_was_done_to_the_media_is_told(omni):
    messages = user({"image": picture(1400, 1400)})
    (warning,) = omni.generate(messages, max_new_tokens=1).warnings
    assert warning in omni.score(messages, ["a"]).warnings


def test_choices_that_the_model_would_not_write_get_a_warning(omni):
    scores = omni.score(user("Hi"), [chr(code) for code in range(32, 127)])
    least = min(scores, key=lambda each: each.logprob)
    assert scores.warnings == [] and least.logprob < math.log(0.01)
    assert "less than a 1% chance" in omni.score(user("Hi"), [least.choice]).warnings[0]


def test_a_tie_gets_a_warning(omni, monkeypatch):
    monkeypatch.setattr(pipelines, "probabilities", lambda *_: [0.2, 0.4, 0.4])
    scores = omni.score(user("Hi"), ["a", "b", "c"])
    assert scores.best.choice == "b" and "tie" in scores.warnings[-1]


@pytest.mark.parametrize("choice", ["ab", "It is about a parcel."])
def test_logits_that_are_not_finite_are_an_error(omni, monkeypatch, choice):
    thinker = omni.engine.model.runner("thinker")
    spoiled = thinker.embeddings.clone()
    spoiled[omni.engine.model.prompts.tokenize(choice)[0]] = math.inf
    omni.score(user("Go"), ["z"])  # so that the prompt, which has these letters too, is cached
    monkeypatch.setattr(thinker, "embeddings", spoiled)
    with pytest.raises(EngineError, match="not finite"):
        omni.score(user("Go"), [choice])


@pytest.mark.parametrize("opening", ["The answer is", "The answer is ", "", "<|im_end|"])
@pytest.mark.parametrize("role", ["assistant", "user"])
def test_a_final_message_is_continued_as_in_transformers(omni, reference, role, opening):
    messages = [*user("Which?"), {"role": role, "content": [{"type": "text", "text": opening}]}]
    tokenizer = reference.processor.tokenizer
    text = reference.processor.apply_chat_template(messages, continue_final_message=True, tokenize=False)
    ids = tokenizer(text, return_tensors="pt").input_ids
    expected = reference.model.generate(input_ids=ids, return_audio=False, thinker_max_new_tokens=4)[0]
    reply = omni.generate(messages, continue_final_message=True, max_new_tokens=4, logprobs=True)
    assert text.endswith(f"{role}\n{opening}") and reply.token_ids == expected[ids.shape[1] :].tolist()
    assert omni.count(messages, continue_final_message=True).prompt_tokens == ids.shape[1]
    (score,) = omni.score(messages, ["a"], continue_final_message=True)
    after = reference.model.thinker(input_ids=ids).logits[0, -1].log_softmax(-1)
    assert score.logprob == pytest.approx(float(after[tokenizer("a").input_ids[0]]), abs=TOLERANCE)


def test_a_continued_message_keeps_its_media_and_can_be_spoken(omni):
    messages = [*user({"image": picture()}, "Which?"), {"role": "assistant", "content": "It is"}]
    options = {
        "voice": "Ethan",
        "max_new_tokens": 4,
        "max_speech_tokens": 4,
        "speech_quality": "fast",
        "seed": 0,
    }
    reply = omni.generate(messages, continue_final_message=True, **options)
    opened = omni.count(messages[:1], **options).prompt_tokens
    assert reply.usage.prompt_tokens == opened + len(omni.engine.model.prompts.tokenize("It is"))
    assert reply.usage.prompt_tokens_details.image_tokens == 12 and len(reply.audio)


@pytest.mark.parametrize(
    "last",
    [
        user("See", {"image": picture()})[0],
        {
            "role": "assistant",
            "content": "Wait",
            "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}],
        },
        {"role": "tool", "content": "3"},
    ],
)
def test_a_message_whose_end_would_be_lost_is_not_continued(omni, last):
    with pytest.raises(InputError, match="end in text"):
        omni.generate([*user("Hi"), last], continue_final_message=True)
