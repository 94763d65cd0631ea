"""A message's `name` and `refusal` reach the prompt."""

import pytest
from PIL import Image

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.messages.defaults import with_defaults
from qwen25_omni_neuron.inputs.prompt.speech import SPEECH_SYSTEM_PROMPT

ASK = {"role": "user", "content": "When?"}


@pytest.fixture(scope="module")
def prompt_of(standin_folder, make_builder):
    builder = make_builder(standin_folder)
    return lambda *messages, **options: builder.tokenizer.decode(builder.build(messages, **options).token_ids)


def said(text, name=None):
    return {"role": "assistant", "content": text, "name": name}


def test_a_name_begins_its_turn(prompt_of):
    assert "user\nAnn: When?<" in prompt_of(ASK | {"name": "Ann"})
    picture = [{"type": "image", "image": Image.new("RGB", (56, 56))}]
    assert "user\nAnn: <|vision_bos|>" in prompt_of({"role": "user", "name": "Ann", "content": picture})


def test_assistants_are_named_only_to_tell_them_apart(prompt_of):
    assert prompt_of(ASK, said("Now", "Bo"), ASK) == prompt_of(ASK, said("Now"), ASK)
    named = prompt_of(ASK, said("Now", "Bo"), said("Later", "Cy"), ASK)
    assert named == prompt_of(ASK, said("Bo: Now"), said("Cy: Later"), ASK)


def test_a_name_leaves_the_voices_system_prompt_as_it_is(prompt_of):
    system = {"role": "system", "name": "Setup", "content": SPEECH_SYSTEM_PROMPT}
    assert prompt_of(system, ASK, speaking=True) == prompt_of(ASK, speaking=True)


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "refusal", "refusal": "No."}]},
        {"content": None, "refusal": "No."},
        {"content": [{"type": "text", "text": "N"}], "refusal": "o."},
    ],
)
def test_a_refusal_is_what_the_assistant_said(prompt_of, fields):
    messages = with_defaults([ASK, {"role": "assistant", **fields}, ASK], max_pixels=10_000)
    assert prompt_of(*messages) == prompt_of(ASK, said("No."), ASK)


@pytest.mark.parametrize("field", ["name", "refusal"])
@pytest.mark.parametrize("value", [5, "\ud800"])
def test_a_field_that_is_not_text_is_refused(prompt_of, field, value):
    with pytest.raises(InputError, match=rf"messages\[0\]\.{field}"):
        prompt_of(ASK | {field: value})
