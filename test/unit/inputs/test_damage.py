"""A damaged packet costs only its own sound or picture."""

import io
from unittest.mock import patch

import av
import numpy as np
import pytest

from qwen25_omni_neuron.inputs.audio.reading import Losses, read_audio, read_blocks
from qwen25_omni_neuron.inputs.image.reading import read_image
from qwen25_omni_neuron.inputs.sources.damage import frames_in
from qwen25_omni_neuron.inputs.video.reading import open_video
from support.builds import user
from support.files import encoded_bytes, image_bytes, item, pcm_bytes, refusal, ruined
from support.media import picture, sound, write_video
from support.videos import number_of, write_numbered

CLIP = sound(3)
SPEECH_FRAME, NO_DATA, COMFORT_NOISE = b"\x3c" + bytes(31), b"\x7c", b"\x44" + bytes(5)  # of AMR


def heard(data, kind="audio", **options):
    return read_audio(item(kind, data, **options), losses := Losses()), losses.warnings


@pytest.mark.parametrize(
    "end",
    [b"\n", bytes(2048), b"LYRICSBEGININD00003110LYR00005hello000035LYRICS200TAG" + bytes(125)],
    ids=len,
)
def test_bytes_after_an_mp3_are_ignored(end):
    data = encoded_bytes(CLIP, 16000, "mp3", "mp3")
    samples, warnings = heard(data + end)
    clean, _ = heard(data)  # with some versions of FFmpeg, it keeps the encoder's padding
    assert np.array_equal(samples[: len(clean)], clean) and not warnings
    assert len(samples) < len(CLIP) + 1152


def test_joined_mp3s_are_both_heard():
    data = encoded_bytes(CLIP, 16000, "mp3", "mp3", title="A song")
    samples, warnings = heard(data + data)
    assert 2 * len(CLIP) <= len(samples) < 2 * len(CLIP) + 4000 and not warnings
    assert np.correlate(samples[len(CLIP) :], CLIP).max() > 0.9 * (CLIP @ CLIP)


def test_aac_that_stops_in_a_frame():
    data = encoded_bytes(CLIP, 16000, "adts", "aac")
    whole, _ = heard(data)
    with av.open(io.BytesIO(data)) as container:
        start = list(container.demux())[40].pos
    for kept in (1, 3, 6, 7, 20):  # the header has 7 bytes
        samples, warnings = heard(data[: start + kept])
        assert np.array_equal(samples, whole[: 40 * 1024]) and not warnings


@pytest.mark.parametrize(("format", "codec"), [("mp3", "mp3"), ("ipod", "aac"), ("matroska", "aac")])
def test_sound_after_damage_keeps_its_time(format, codec):
    data = encoded_bytes(CLIP, 16000, format, codec)
    damaged = ruined(data, slice(20, 24), audio=0)
    (samples, warnings), (whole, _) = heard(damaged), heard(data)
    assert len(warnings) == 1 and "is damaged" in warnings[0]
    assert 0 <= len(samples) - len(whole) < 576  # a damaged MP3 keeps the padding of its last frame
    assert np.corrcoef(samples[32000:48000], whole[32000:48000])[0, 1] > 0.99
    assert np.array_equal(np.concatenate(list(read_blocks(item("audio", damaged)))), samples)
    assert not heard(damaged, audio_start=2.5)[1]


@pytest.mark.parametrize("chosen", [slice(5, -5), slice(5, None), slice(None)], ids=str)
def test_mostly_unreadable_sound_is_refused(chosen):
    data = ruined(encoded_bytes(CLIP, 16000, "ipod", "aac"), chosen, audio=0)
    assert "cannot be decoded" in refusal(read_audio, item("audio", data))


@pytest.mark.parametrize("pause", [NO_DATA, COMFORT_NOISE])
def test_amrs_pauses_are_silence_and_no_damage(pause):
    samples, warnings = heard(b"#!AMR\n" + SPEECH_FRAME * 25 + pause * 100 + SPEECH_FRAME * 25)
    assert len(samples) == 3 * 16000 and not warnings


def test_a_videos_damaged_sound_stays_with_its_pictures(tmp_path):
    data = write_video(tmp_path / "a.mp4", 3, sound_seconds=3).read_bytes()
    whole, _ = heard(data, "video")
    samples, warnings = heard(ruined(data, slice(10, 14), audio=0), "video")
    assert len(samples) == len(whole) and len(warnings) == 1
    assert np.corrcoef(samples[-16000:], whole[-16000:])[0, 1] > 0.99


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.flv"])
@pytest.mark.parametrize(("chosen", "stand_in"), [(slice(14, 16), 13), (slice(28, 30), 27)], ids=str)
def test_a_lost_frame_is_replaced_by_the_one_before(tmp_path, name, chosen, stand_in):
    data = ruined(write_numbered(tmp_path / name, 30, g="1").read_bytes(), chosen, video=0)
    video = open_video(item("video", data))
    ticks = range(video.timeline.ticks)
    expected = [stand_in if tick in range(30)[chosen] else tick for tick in ticks]
    assert [number_of(frame) for frame in video.read(list(map(video.timeline.frame_at, ticks)))] == expected
    (warning,) = [*video.warnings, *video.read_warnings]
    assert len(ticks) >= 28 and "2 of its 30 frames" in warning


def test_frames_lost_at_the_start_keep_their_time(tmp_path):
    data = ruined(write_numbered(tmp_path / "a.mp4", 30, g="1").read_bytes(), slice(3), video=0)
    video = open_video(item("video", data))
    assert [number_of(frame) for frame in video.read([0, 2, 4, 29])] == [3, 3, 4, 29]


def test_a_prompt_warns_of_lost_frames_or_refuses_them(standin_folder, make_builder, tmp_path):
    builder, data = make_builder(standin_folder), write_numbered(tmp_path / "a.mp4", 30, g="1").read_bytes()
    prompt = builder.build(user({"video": ruined(data, slice(10, 20), video=0)}))
    assert len(prompt) == len(builder.build(user({"video": data})))
    assert len(prompt.warnings) == 1 and "10 of its 30 frames" in prompt.warnings[0]
    for chosen in (slice(5, 25), slice(None)):
        video = item("video", ruined(data, chosen, video=0))
        assert "frames" in refusal(lambda each: builder.build(user({"video": each.source})), video)


@pytest.mark.parametrize(
    "error", [av.error.MemoryError(12, "No memory"), TypeError("a bug"), OSError(28, "")]
)
def test_our_own_failures_are_not_damage(error):
    class Decoder:
        def decode(self, packet):
            raise error

    with pytest.raises(type(error)):
        frames_in(None, Decoder())


@pytest.mark.parametrize("error", [ValueError, TypeError, OSError])
@pytest.mark.parametrize(
    ("target", "kind"),
    [
        *((name, "audio") for name in ("av.open", "av.AudioResampler", "soxr.ResampleStream")),
        ("av.open", "video"),
        ("PIL.PngImagePlugin.PngImageFile.__init__", "image"),
    ],
)
def test_a_librarys_error_is_not_blamed_on_the_file(target, kind, error):
    read = {"audio": read_audio, "video": open_video, "image": read_image}[kind]
    data = image_bytes(picture()) if kind == "image" else pcm_bytes(CLIP, 44100)
    with patch(target, side_effect=error("no such option")), pytest.raises(error) as caught:
        read(item(kind, data))
    assert caught.type is error


def test_a_header_that_points_before_the_start_of_its_file_is_damage(tmp_path):
    data = bytearray(pcm_bytes(CLIP, 16000, "CAF", "PCM_16"))
    place = data.index(b"free") + 4
    data[place : place + 8] = (2**63 - 999).to_bytes(8, "big")
    (path := tmp_path / "a.caf").write_bytes(data)
    for source in (path, bytes(data)):
        assert "cannot be decoded" in refusal(read_audio, item("audio", source))


def test_an_embedding_warns_of_lost_frames(omni, tmp_path):
    data = write_numbered(tmp_path / "a.mp4", 30, g="1").read_bytes()
    (warning,) = omni.encode({"video": ruined(data, slice(10, 20), video=0), "max_pixels": 56 * 56}).warnings
    assert "10 of its 30 frames" in warning
