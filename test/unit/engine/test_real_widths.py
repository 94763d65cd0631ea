"""The whole pipeline at the real widths, with every stack cut to two layers. Run with `-m full_size -s`."""

import gc

import pytest

from qwen25_omni_neuron import Omni
from qwen25_omni_neuron.standin import write_standin
from support.builds import user
from support.measures import snr_db
from support.media import write_picture, write_video, write_wav
from support.reference import Reference
from support.shared import real_checkpoint


@pytest.mark.full_size
@pytest.mark.parametrize("size", ["7b", "3b"])
def test_tp4_equals_the_reference(size, tmp_path, build):
    write_standin(tmp_path / "standin", like=real_checkpoint(size), layers=2)
    messages = user(
        {"type": "image", "image": str(write_picture(tmp_path / "a.png", 196, 140))},
        {"type": "audio", "audio": str(write_wav(tmp_path / "a.wav", 2.53))},
        {"type": "video", "video": str(write_video(tmp_path / "a.mp4", 2.0, sound_seconds=1.2))},
        "What is all this?",
    )
    options = {
        "voice": "Ethan",
        "seed": 0,
        "use_audio_in_video": True,
        "max_new_tokens": 8,
        "max_speech_tokens": 30,
    }
    expected = Reference(tmp_path / "standin").speak(messages, **options)
    gc.collect()
    folder = build(tmp_path / "standin", tensor_parallel_size=4, buckets=None, max_model_len=None)
    with Omni.load(folder, progress=False) as omni:
        reply = omni.generate(messages, speech_temperature=0, **options)
    print(f"{size}: {reply.usage.prompt_tokens} prompt tokens, {snr_db(reply.audio, expected.audio):.0f} dB")
    assert (reply.token_ids, reply.codes) == (expected.token_ids, expected.codes)
    assert snr_db(reply.audio, expected.audio) >= 60
