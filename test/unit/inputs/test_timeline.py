"""Sound lies where a player sounds it, whatever is missing before it, and only damage draws a warning."""

import io
from functools import cache

import av
import numpy as np
import pytest

from qwen25_omni_neuron.inputs.audio.reading import Losses, read_audio
from support.files import item, pcm_bytes, refusal

RATE = 48000
TIME = np.arange(6 * RATE) / RATE
# Faint noise, so that every second takes about as many bytes, and a tone from 4.5 to 4.7 s.
SOUND = np.random.default_rng(0).normal(0, 0.02, len(TIME)) + 0.7 * np.sin(2800 * TIME) * (
    abs(TIME - 4.6) < 0.1
)
FILMS = [("mp4", "aac"), ("matroska", "aac"), ("mpegts", "mp2"), ("webm", "libopus")]
CLIPS = [
    *FILMS,
    *[("ogg", "libopus"), ("ogg", "vorbis"), ("flac", "flac"), ("flv", "aac"), ("mp3", "mp3")],
    *[("adts", "aac"), ("ac3", "ac3"), ("mpeg", "mp2")],
]


@cache
def recording(format, codec, pictures=False, late=0, hole=(0, 0), first_picture=0):
    if codec == "vorbis":
        return pcm_bytes(SOUND, RATE, "OGG", "VORBIS")
    with av.open(file := io.BytesIO(), "w", format, container_options={"cluster_time_limit": "500"}) as out:
        packets, audio = [], out.add_stream(codec, rate=RATE, layout="mono")
        if pictures:
            video = out.add_stream("libvpx" if format == "webm" else "mpeg4", rate=5, width=32, height=32)
            for number in range(5 * first_picture, 5 * (6 + late)):
                picture = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), "uint8"))
                picture.pts = number
                packets += video.encode(picture)
            packets += video.encode()
        frame = av.AudioFrame.from_ndarray(SOUND[None].astype("f4"), "flt", "mono")
        frame.sample_rate, frame.pts = RATE, late * RATE
        sound = audio.encode(frame) + audio.encode()
        packets += [each for each in sound if not hole[0] <= each.pts * each.time_base < hole[1]]
        out.mux(sorted(packets, key=lambda each: each.dts * each.time_base))
    return file.getvalue()


def zeroed(data, start, share):
    first, count = int(len(data) * start), int(len(data) * share)
    return data[:first] + bytes(count) + data[first + count :]


def heard(data, kind="audio"):
    """When the last tone is loud, and the warnings."""
    samples = read_audio(item(kind, data), losses := Losses())
    return np.flatnonzero(abs(samples) > 0.4)[-1] / 16000, losses.warnings


def near(seconds):
    return pytest.approx(seconds, abs=0.06)  # an encoder's delay, which some formats do not record


@pytest.mark.parametrize(("format", "codec"), CLIPS)
def test_a_whole_file_draws_no_warning(format, codec):
    assert heard(recording(format, codec)) == (near(4.7), [])


@pytest.mark.parametrize("kind", ["audio", "video"])
@pytest.mark.parametrize(("format", "codec"), FILMS)
def test_a_late_start_is_silence(format, codec, kind):
    assert heard(recording(format, codec, pictures=True, late=3), kind) == (near(7.7), [])


@pytest.mark.parametrize(("format", "codec"), FILMS)
def test_sound_before_the_first_picture_is_left_out_with_a_warning(format, codec):
    film = recording(format, codec, pictures=True, first_picture=2)
    time, (warning,) = heard(film, "video")
    assert time == near(2.7) and "2.0 s of sound before its first picture" in warning
    assert heard(film, "audio") == (near(4.7), [])


@pytest.mark.parametrize("pictures", [False, True])
@pytest.mark.parametrize(("format", "codec"), FILMS)
def test_a_hole_is_silence_and_no_damage_outside_a_broadcast(format, codec, pictures):
    time, warnings = heard(recording(format, codec, pictures, hole=(1, 3)))
    assert time == near(4.7) and (format == "mpegts" or not warnings)


def test_a_recorder_may_be_muted_for_most_of_the_time():
    assert heard(recording("webm", "libopus", hole=(0.2, 4.2))) == (near(4.7), [])


@pytest.mark.parametrize("share", [0.01, 0.1])
@pytest.mark.parametrize(("format", "codec"), CLIPS)
def test_damage_is_silence_and_is_warned_of(format, codec, share):
    time, warnings = heard(zeroed(recording(format, codec), 0.3, share))
    assert time == near(4.7) and "is damaged" in warnings[-1]
    assert ["are a guess" in each for each in warnings[:-1]] == [True] * (format == "adts")


@pytest.mark.parametrize(("format", "codec"), [("webm", "libopus"), ("ogg", "vorbis"), ("adts", "aac")])
def test_a_lost_end_is_warned_of(format, codec):
    data = recording(format, codec)
    for damaged in (zeroed(data, 0.88, 0.12), zeroed(data, 0.86, 0.02)):
        assert heard(damaged)[1]


@pytest.mark.parametrize(("format", "codec"), [("webm", "libopus"), ("flac", "flac")])
def test_a_file_that_is_mostly_skipped_is_refused(format, codec):
    assert "cannot be read" in refusal(read_audio, item("audio", zeroed(recording(format, codec), 0.2, 0.6)))


def test_a_joined_file_has_a_time_line_of_its_own():
    joined = recording("webm", "libopus") + recording("webm", "libopus", hole=(1, 3))
    assert heard(joined) == (near(10.7), [])


def test_a_broadcast_may_change_its_clock():
    assert heard(recording("mpegts", "mp2") + recording("mpegts", "mp2", late=900)) == (near(10.7), [])
