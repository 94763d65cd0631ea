"""A bfloat16 build runs every component, at every TP degree."""

import pytest

from qwen25_omni_neuron import Omni
from support.builds import user
from support.media import picture, sound


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_the_whole_pipeline_stays_near_float32(standin, build, omni, ranks):
    messages = user({"type": "image", "image": picture()}, {"type": "audio", "audio": sound()}, "Hello")
    options = {
        "voice": "Ethan",
        "seed": 0,
        "speech_temperature": 0,
        "max_new_tokens": 3,
        "max_speech_tokens": 6,
    }
    expected = omni.generate(messages, **options)
    folder = build(standin, tensor_parallel_size=ranks, dtype="bfloat16", speech_dtype="bfloat16")
    with Omni.load(folder, progress=False) as narrow:
        reply = narrow.generate(messages, **options)
    assert reply.token_ids[0] == expected.token_ids[0]
    assert reply.audio.shape == expected.audio.shape
    assert reply.audio.std() == pytest.approx(expected.audio.std(), rel=0.2)
