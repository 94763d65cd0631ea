"""Every form of a sound gives the samples of its clean form."""

import librosa
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from qwen_omni_utils import process_audio_info

from qwen25_omni_neuron.inputs.audio.reading import read_audio
from support.files import encoded_bytes, item, movie_bytes, pcm_bytes, refusal
from support.media import sound


def heard(source, **options):
    return read_audio(item("audio", source, **options))


def assert_near(samples, expected, tolerance=1e-6):
    assert samples.dtype == np.float32 and samples.shape == expected.shape
    np.testing.assert_allclose(samples, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("format", "subtype", "step"),
    [
        *(("WAV", "PCM_U8", 2**-7), ("WAV", "PCM_16", 2**-15), ("WAV", "PCM_24", 2**-23)),
        *(("WAV", "PCM_32", 2**-23), ("WAV", "FLOAT", 0), ("WAV", "DOUBLE", 0)),
        *(("WAV", "ULAW", 2**-5), ("WAV", "ALAW", 2**-5), ("RF64", "PCM_16", 2**-15)),
        *(("FLAC", "PCM_24", 2**-23), ("AIFF", "PCM_16", 2**-15), ("CAF", "PCM_16", 2**-15)),
    ],
)
def test_sample_types(format, subtype, step):
    assert_near(heard(pcm_bytes(sound(), 16000, format, subtype)), sound(), step)


@pytest.mark.parametrize(
    ("format", "codec"), [("mp3", "mp3"), ("ogg", "libopus"), ("webm", "libopus"), ("ipod", "aac"), ("", "")]
)
def test_lossy_formats_keep_their_timing(format, codec):
    clip = sound(1, 48000)
    data = encoded_bytes(clip, 48000, format, codec) if format else pcm_bytes(clip, 48000, "OGG", "VORBIS")
    samples = heard(data)
    assert 16000 <= len(samples) < 16000 + 1024 / 3  # AAC fills its last frame
    assert np.corrcoef(samples[:16000], heard(clip, sample_rate=48000))[0, 1] > 0.99


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.sampled_from([8000, 11025, 16000, 44100, 48000, 96000]),
    st.sampled_from([1, 2, 6, 8]),
    st.floats(0, 1.5),
    st.none() | st.floats(0.05, 2),
)
def test_rates_channels_and_windows_against_qwen(tmp_path_factory, rate, channels, start, length):
    path = tmp_path_factory.mktemp("audio") / "a.wav"
    path.write_bytes(pcm_bytes(np.stack([sound(1.7, rate, seed) for seed in range(channels)], 1), rate))
    window = {"audio_start": start} | ({"audio_end": start + length} if length else {})
    for source in (str(path), sound(1.7)):
        messages = [{"role": "user", "content": [{"type": "audio", "audio": source, **window}]}]
        assert_near(heard(source, **window), process_audio_info(messages, False)[0])


def test_arrays_in_any_layout():
    stereo = np.stack([sound(2, 44100, seed) for seed in range(2)])
    expected = librosa.resample(stereo.mean(0), orig_sr=44100, target_sr=16000)
    for source in (stereo, stereo.T, stereo.astype(">f8"), torch.tensor(stereo, requires_grad=True)):
        assert_near(heard(source, sample_rate=44100), expected)
    assert_near(heard(np.rint(sound() * 2**15).astype(np.int16)), sound(), 2**-15)
    assert_near(heard(np.rint(sound() * 128 + 128).astype(np.uint8)), sound(), 2**-7)
    assert_near(heard(torch.tensor(sound()).bfloat16()), sound(), 2**-9)


def test_a_tag_that_is_not_utf8_is_ignored():
    data = encoded_bytes(sound(), 16000, "wav", "pcm_f32le", title="Cafe")
    assert data.count(b"Cafe") == 1
    assert_near(heard(data.replace(b"Cafe", "Café".encode("latin-1"))), sound())


def test_a_rate_that_changes_midway():
    parts = [encoded_bytes(sound(1, rate), rate, "adts", "aac") for rate in (44100, 22050)]
    assert len(heard(b"".join(parts))) == sum(len(heard(part)) for part in parts)


def test_a_videos_sound_follows_the_pictures():
    clip, silence = sound(), np.zeros(8000, np.float32)
    for pieces, picture_start, window, expected in [
        ([(0, clip)], 0, {}, [clip]),
        ([(0.5, clip)], 0, {}, [silence, clip]),
        ([(0, clip)], 0.5, {}, [clip[8000:]]),
        ([(7, clip)], 7, {}, [clip]),
        ([(0, clip), (1.5, clip)], 0, {}, [clip, silence, clip]),
        ([(3.5, clip)], 3, {"video_start": 0.25, "video_end": 1}, [silence[4000:], clip[:8000]]),
        ([(0, clip)], 0, {"video_start": 1.5}, [clip[:0]]),
    ]:
        samples = read_audio(item("video", movie_bytes(pieces, picture_start), **window))
        assert_near(samples, np.concatenate(expected), 2**-15)
    assert_near(heard(movie_bytes([(0.5, clip)])), np.concatenate([silence, clip]), 2**-15)


def test_unusable_sound():
    flac = pcm_bytes(sound(4), 16000, "FLAC", "PCM_16")
    last_frame = flac.rindex(b"\xff\xf8\xc5", 0, len(flac) // 2)
    for source, options, code, words in [
        (flac[:last_frame], {}, "invalid_media", "of its 4.0 s"),
        (np.zeros((2, 2, 9)), {}, "invalid_media", "shape"),
        (np.zeros(9, np.int64), {}, "invalid_media", "int64"),
        (np.full(9, np.nan), {}, "invalid_media", "NaN"),
        (sound() * 2**15, {}, "invalid_media", "Scale"),
        (flac, {"audio_start": 5}, "invalid_media", "ends at 4 s"),
        (flac, {"audio_start": 2, "audio_end": 1}, "invalid_message", "after the start"),
        (flac, {"sample_rate": 8000}, "invalid_message", "own rate"),
    ]:
        assert words in refusal(read_audio, item("audio", source, **options), code)
