"""The whole pipeline against transformers: equal greedy tokens and codes, and the same waveform."""

from functools import cache

import pytest

from qwen25_omni_neuron import Omni
from support.builds import user
from support.measures import snr_db
from support.media import write_picture, write_video, write_wav

# More codes than reply tokens, and four DiT blocks plus a partial one.
LENGTHS = {"max_new_tokens": 8, "max_speech_tokens": 54}
CASES = ["text", "image", "audio", "video", "video with sound", "all together"]


@pytest.fixture(scope="module")
def requests(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    # Ragged windows; over 400 audio frames with an odd tail; a video longer than its sound.
    image = {"type": "image", "image": str(write_picture(folder / "a.png", 196, 140))}
    other = {"type": "image", "image": str(write_picture(folder / "b.png", 84, 252, seed=1))}
    audio = {"type": "audio", "audio": str(write_wav(folder / "a.wav", 4.53))}
    video = {"type": "video", "video": str(write_video(folder / "a.mp4", 2.0))}
    talkie = {"type": "video", "video": str(write_video(folder / "b.mp4", 4.0, sound_seconds=2.2))}
    conversations = {
        "text": user("Say something."),
        "image": user(image, "Compare with", other),
        "audio": user(audio, "What is this?"),
        "video": user(video, "What happens?"),
        "video with sound": user(talkie),
        "all together": user(image, audio, "and", talkie, "What is all this?"),
    }
    return {
        case: (
            conversations[case],
            {
                "voice": ["Chelsie", "Ethan"][seed % 2],
                "seed": seed,
                "use_audio_in_video": seed >= 4,
                **LENGTHS,
            },
        )
        for seed, case in enumerate(CASES)
    }


@pytest.fixture(scope="module")
def expected_of(reference_of, requests):
    return cache(lambda layout, case: reference_of(layout).speak(requests[case][0], **requests[case][1]))


@pytest.fixture(
    scope="module", params=[("7b", 1), ("7b", 4), ("3b", 1), ("3b", 4)], ids=lambda p: f"{p[0]}-tp{p[1]}"
)
def loaded(request, standin_of, build):
    layout, ranks = request.param
    with Omni.load(build(standin_of(layout), tensor_parallel_size=ranks), progress=False) as omni:
        yield layout, omni


def assert_same_reply(omni, request, expected):
    messages, options = request
    reply = omni.generate(messages, speech_temperature=0, **options)
    assert reply.token_ids == expected.token_ids
    assert reply.codes == expected.codes
    assert snr_db(reply.audio, expected.audio) >= 60
    assert (reply.finish_reason, reply.speech_finish_reason) == ("length", "length")


@pytest.mark.parametrize("case", CASES)
def test_reply_equals_the_reference(loaded, case, requests, expected_of):
    layout, omni = loaded
    assert_same_reply(omni, requests[case], expected_of(layout, case))


@pytest.mark.parametrize(("layout", "ranks"), [("3b", 2), ("7b", 8)])
def test_other_tp_degrees(layout, ranks, standin_of, build, requests, expected_of):
    with Omni.load(build(standin_of(layout), tensor_parallel_size=ranks), progress=False) as omni:
        assert_same_reply(omni, requests["all together"], expected_of(layout, "all together"))


def test_default_buckets(standin, build, requests, expected_of):
    with Omni.load(build(standin, buckets=None, max_model_len=None), progress=False) as omni:
        assert_same_reply(omni, requests["all together"], expected_of("7b", "all together"))
