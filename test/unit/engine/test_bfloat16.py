"""A bfloat16 build, at every TP degree, judged by transformers in float32 on the build's own choices."""

import pytest

from qwen25_omni_neuron import Omni
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from support.builds import user
from support.forcing import Judge
from support.measures import snr_db
from support.media import write_picture, write_wav

SPEAKER = {"voice": "Ethan", "seed": 0}
LENGTHS = {"max_new_tokens": 6, "max_speech_tokens": 12}
# One rounding to bfloat16 leaves about 55 dB, and the whole pipeline 43. Another voice or another noise
# gives 7. The limit allows four times our error, since CPUs with bfloat16 instructions round elsewhere.
LEAST_SNR_DB = 31


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    image = {"type": "image", "image": str(write_picture(folder / "a.png", 196, 140))}
    return user(image, {"type": "audio", "audio": str(write_wav(folder / "a.wav", 1.0))}, "Hello")


@pytest.fixture(scope="module")
def judge(standin):
    return Judge(open_checkpoint(standin), "bfloat16")


@pytest.fixture(scope="module")
def verdict_on(judge, messages):
    """The reference runs once for each different reply."""
    verdicts = {}

    def follow(reply):
        choices = tuple(reply.token_ids), tuple(reply.codes)
        if choices not in verdicts:
            verdicts[choices] = judge.follow(messages, reply, **SPEAKER)
        return verdicts[choices]

    return follow


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_tokens_codes_and_waveform_are_float32s(standin, build, messages, judge, verdict_on, ranks):
    folder = build(standin, tensor_parallel_size=ranks, dtype="bfloat16", speech_dtype="bfloat16")
    with Omni.load(folder, progress=False) as omni:
        reply = omni.generate(messages, speech_temperature=0, **SPEAKER, **LENGTHS)
    verdict = verdict_on(reply)
    judge.check_text(reply, verdict)
    assert len(verdict.code_gaps) == len(reply.codes) > 0
    assert max(verdict.code_gaps) <= judge.margin, verdict.code_gaps
    assert snr_db(reply.audio, verdict.audio) >= LEAST_SNR_DB
