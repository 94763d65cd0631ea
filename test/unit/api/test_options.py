"""Request options, as they are refused."""

import numpy as np
import pytest
import torch

from qwen25_omni_neuron import InputError
from qwen25_omni_neuron.engine.options import OPTIONS, Options
from support.builds import user


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("speaker", "voice"),
        ("return_audio", "voice"),
        ("do_sample", "temperature"),
        ("thinker_do_sample", "temperature"),
        ("thinker_max_new_tokens", "max_new_tokens"),
        ("thinker_top_p", "top_p"),
        ("talker_max_new_tokens", "max_speech_tokens"),
    ],
)
def test_an_option_of_transformers_is_refused_with_our_name_for_it(omni, theirs, ours):
    with pytest.raises(InputError, match=f"{theirs} is transformers' option. Here, use {ours}[.:]"):
        omni.generate(user("Hi"), **{theirs: 1})


def test_stop_strings_have_a_limit():
    assert len(Options(stop=["x" * 1000] * 256).stop) == 256
    for stop in (["x"] * 257, "x" * 1001):
        with pytest.raises(InputError, match="stop takes up to 256 strings of 1,000 characters"):
            Options(stop=stop)


@pytest.mark.parametrize("limit", [0, 5000])
def test_an_error_can_name_the_option_as_its_caller_does(omni, limit):
    with pytest.raises(InputError) as caught:
        omni.generate(user("Hi"), max_new_tokens=limit)
    caught.value.respell({"max_new_tokens": "max_tokens"})
    assert "max_tokens" in str(caught.value) and "max_new_tokens" not in str(caught.value)


def test_generate_has_no_exact_speech(omni):
    with pytest.raises(InputError, match="Unknown option 'exact_speech'"):
        omni.generate(user("Hi"), exact_speech=True)


@pytest.mark.parametrize("name", OPTIONS)
def test_huge_values_and_arrays_get_a_short_error(omni, name):
    texts = ["abc" * 100_000, ["abc"] * 100_000 + [""], [[["x" * 999] * 99] * 99] * 99]
    for value in [10**400, -(10**5000), [10**5000], np.array([True, False]), torch.ones(2), *texts]:
        with pytest.raises(InputError, match=name) as caught:
            omni.generate(user("Hi"), **{name: value})
        assert len(str(caught.value)) < 1000


@pytest.mark.parametrize("temperature", [5e-324, 1e308])
def test_the_extremes_of_a_float_are_sampled_from(omni, temperature):
    options = {"temperature": temperature, "speech_temperature": temperature, "top_k": 10**300, "top_p": 0.9}
    reply = omni.generate(
        user("Hi"),
        voice="Ethan",
        seed=0,
        max_new_tokens=3,
        max_speech_tokens=3,
        speech_quality="fast",
        **options,
    )
    assert len(reply.token_ids) == 3 and len(reply.codes) == 2
