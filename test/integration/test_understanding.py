"""Text, a picture and a sound in; text out."""

from dataclasses import replace

import pytest
import torch

from qwen25_omni_neuron.inputs.prompt.features import Features
from support.builds import user
from support.media import picture, sound

TOKENS = 12
QUESTION = user("Why is the sky blue?")


@pytest.fixture
def answer(model, judge):
    def checked(messages):
        reply = model.generate(messages, max_new_tokens=TOKENS)
        judge.check_text(reply, judge.follow(messages, reply))
        return reply

    return checked


def test_text(answer, judge):
    reply = answer(QUESTION)
    assert reply.text == judge.reference.processor.decode(reply.token_ids, skip_special_tokens=True)
    assert reply.audio is None


def test_a_wrong_reply_is_refused(model, judge):
    reply = model.generate(QUESTION, max_new_tokens=TOKENS)
    wrong = replace(reply, token_ids=list(range(len(reply.token_ids))))
    assert max(judge.follow(QUESTION, wrong).token_gaps) > judge.margin


def test_image(answer):
    reply = answer(user({"type": "image", "image": picture(224, 168)}, "Describe the colours."))
    assert reply.usage.prompt_tokens_details.image_tokens == 8 * 6


def test_the_audio_front_end_gives_the_references_features(checkpoint, judge):
    samples = sound(2.5)
    expected = judge.reference.inputs(user({"type": "audio", "audio": samples}))
    frames = expected["input_features"][0].T[expected["feature_attention_mask"][0].bool()]
    features = Features(checkpoint.folder, checkpoint.config).sound(samples).features
    torch.testing.assert_close(features, frames, atol=1e-4, rtol=0)


def test_audio(answer):
    reply = answer(user({"type": "audio", "audio": sound(3)}, "What do you hear?"))
    assert reply.usage.prompt_tokens_details.audio_tokens == 3 * 25
