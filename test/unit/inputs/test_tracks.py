"""Which track of a file is heard, and how its channels are mixed."""

import io

import av
import numpy as np
import pytest
from av.stream import Disposition
from hypothesis import given, settings
from hypothesis import strategies as st

from qwen25_omni_neuron.inputs.audio.reading import Losses, read_audio
from qwen25_omni_neuron.inputs.video.reading import open_video
from support.files import item, pcm_bytes, refusal, tracks_bytes
from support.media import sound


def assert_same(samples, expected):
    np.testing.assert_allclose(samples, expected, atol=2**-14)


@pytest.mark.parametrize("default", [0, 1, 2])
def test_the_default_track_is_heard_and_the_others_are_named(default):
    samples = read_audio(item("audio", tracks_bytes(default)), losses := Losses())
    assert_same(samples, sound(0.3, seed=default))
    (warning,) = losses.tracks
    assert f"(1: 'eng'; 2: 'deu'; 3: 'fra'), and only track {default + 1} is heard" in warning


@pytest.mark.parametrize("kind", ["audio", "video"])
def test_a_chosen_track_needs_no_warning(kind):
    assert_same(
        read_audio(item(kind, tracks_bytes(1), audio_track=3), losses := Losses()), sound(0.3, seed=2)
    )
    assert not losses.warnings


def test_a_track_that_is_not_there_is_refused():
    for source, number in ((tracks_bytes(0), 4), (tracks_bytes(0), 1.5), (sound(), 2)):
        assert "no audio_track" in refusal(
            read_audio, item("audio", source, audio_track=number), "invalid_message"
        )


def test_the_default_picture_track_is_seen():
    with av.open(file := io.BytesIO(), "w", "matroska") as container:
        streams = [container.add_stream("mpeg4", rate=5, width=width, height=32) for width in (32, 64)]
        streams[1].disposition = Disposition.default.value
        for stream in streams:
            container.mux(stream.encode(av.VideoFrame(stream.width, 32, "yuv420p")) + stream.encode())
    video = open_video(item("video", file.getvalue()))
    assert video.size.width == 64 and "2 picture tracks" in video.warnings[0]


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.floats(0.7, 1.4), st.floats(0.1, 9), st.floats(0, 0.1), st.booleans())
def test_opposed_channels_give_the_sound_of_right_ones(gain, seconds, offset, as_file):
    clip = sound(seconds)
    opposed = np.stack([clip + offset, offset - gain * clip], 1)
    samples = read_audio(item("audio", pcm_bytes(opposed) if as_file else opposed))
    assert_same(samples, (1 + gain) / 2 * clip)


def test_channels_that_cancel_only_in_part_of_a_file():
    clip = sound(20)
    stereo = np.stack([clip, np.where(np.arange(len(clip)) < 10 * 16000, clip, -clip)], 1)
    samples = read_audio(item("audio", pcm_bytes(stereo)))
    assert (samples == 0).sum() < 8000  # where the polarity changes
