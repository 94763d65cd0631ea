"""The Talker, and the whole way from a question to a waveform."""

import numpy as np
import pytest

from support.builds import user
from support.measures import snr_db

QUESTION = user("Say hello, and tell me what you can do.")
LIMITS = {"max_new_tokens": 12, "max_speech_tokens": 40}
SAMPLES_IN_A_CODE = 480


@pytest.fixture(scope="module")
def spoken(model, judge):
    reply = model.generate(QUESTION, voice="Chelsie", seed=3, speech_temperature=0, **LIMITS)
    return reply, judge.follow(QUESTION, reply, voice="Chelsie", seed=3)


def test_the_talker_chooses_the_references_codes(spoken, judge):
    reply, verdict = spoken
    judge.check_text(reply, verdict)
    assert len(verdict.code_gaps) == len(reply.codes) > 0
    assert max(verdict.code_gaps) <= judge.margin, verdict.code_gaps


def test_the_waveform_is_the_references(spoken, built_with):
    if built_with["speech_dtype"] != "float32":
        pytest.skip("only float32 speech follows the reference sample by sample")
    reply, verdict = spoken
    assert snr_db(reply.audio, verdict.audio) > 40


def test_sampled_speech_is_sound_and_follows_its_seed_and_voice(model):
    first, again, other = (
        model.generate(QUESTION, voice=voice, seed=0, **LIMITS) for voice in ("Ethan", "Ethan", "Chelsie")
    )
    assert (first.sample_rate, first.audio.dtype) == (24000, np.float32)
    assert len(first.audio) == SAMPLES_IN_A_CODE * len(first.codes)
    assert 1e-3 < np.abs(first.audio).max() <= 1
    assert first.codes == again.codes
    assert snr_db(again.audio, first.audio) > 40
    assert first.token_ids == other.token_ids
    assert not np.array_equal(first.audio, other.audio)
