"""`Omni.count`, and prompts that are built apart from their request."""

import asyncio
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qwen25_omni_neuron import AsyncOmni, InputError
from qwen25_omni_neuron.engine.options import Options
from support.builds import CONTEXT, user
from support.media import picture, sound, write_video

SIDES = st.integers(2, 200)
ITEMS = st.one_of(
    st.builds(lambda width, height: {"image": picture(width, height)}, SIDES, SIDES),
    st.builds(lambda samples: {"audio": sound(samples / 16000)}, st.integers(321, 70_000)),
    st.builds(
        lambda width, height, frames: {"video": [picture(width, height)] * frames, "max_pixels": 12544},
        SIDES,
        SIDES,
        st.integers(1, 5),
    ),
)


def assert_exact(omni, items, **options):
    messages = user("Look", *items)
    counted, prompt = omni.count(messages, **options), omni.engine.model.prompts.build(messages, **options)
    placeholders = omni.engine.model.prompts._template.placeholders.values()
    assert counted.prompt_tokens == len(prompt)
    assert counted.text_tokens == sum(index not in placeholders for index in prompt.token_ids.tolist())
    for item, count in zip(items, counted.items, strict=True):
        embedding = omni.encode(item, **options)
        assert (count.tokens, count.audio_tokens) == (
            embedding.tokens,
            len(embedding.tensors.get("audio", ())),
        )


@settings(max_examples=25)
@given(st.lists(ITEMS, min_size=1, max_size=3))
def test_counts_equal_the_placeholders_and_the_encoders_rows(omni, items):
    assert_exact(omni, items)


def test_a_video_with_sound(omni, tmp_path):
    video = write_video(tmp_path / "a.mp4", 2.5, sound_seconds=1.7)
    assert_exact(omni, [{"video": video, "max_pixels": 6272}], use_audio_in_video=True)


def test_a_count_follows_the_options_and_goes_past_the_context(omni):
    options = {"voice": "Ethan", "max_new_tokens": 1, "max_speech_tokens": 1}
    counted = omni.count(user("Hi"), **options)
    assert counted.fits and counted.prompt_tokens == omni.generate(user("Hi"), **options).usage.prompt_tokens
    long = user({"audio": sound(60)})
    counted = omni.count(long)
    assert (counted.items[0].tokens, counted.fits, counted.max_model_len) == (1500, False, CONTEXT)
    with pytest.raises(InputError) as caught:
        omni.generate(long)
    assert counted.warnings == [str(caught.value)]


def test_a_prompt_can_be_built_elsewhere(omni, compiled):
    messages = user({"image": picture()}, {"audio_embeds": omni.encode({"audio": sound()})}, "Hi")
    options, recipe = Options(max_new_tokens=4), pickle.dumps(omni.engine.model.prompts.recipe)
    prompt = pickle.dumps(pickle.loads(recipe).builder().build(messages, **omni.prompt_options(options)))

    async def run():
        async with await AsyncOmni.load(compiled, progress=False) as other:
            stream = other.stream_prompt(pickle.loads(prompt), options, exact_speech=True, began=0)
            return [event async for event in stream][-1]

    assert len(recipe) < 10_000
    assert asyncio.run(run()).token_ids == omni.generate(messages, max_new_tokens=4).token_ids


def test_a_persona_is_counted_as_it_is_prompted(omni):
    messages = [{"role": "system", "content": "Be a pirate."}, *user("Hi")]
    options, tokens = {"voice": "Ethan", "max_new_tokens": 2, "max_speech_tokens": 1}, {}
    for exact in (True, False):
        tokens[exact] = omni.generate(messages, exact_prompt=exact, **options).usage.prompt_tokens
        assert omni.count(messages, exact_prompt=exact, **options).prompt_tokens == tokens[exact]
    assert tokens[False] > tokens[True] == omni.count(messages).prompt_tokens
