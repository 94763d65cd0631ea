"""Encoded speech, once saved, as `soundfile`, FFmpeg and Chromium read it."""

import base64
import io

import av
import numpy as np
import pytest
import soundfile

from qwen25_omni_neuron.serving.audio_formats import FileEncoder, encode_file
from qwen25_omni_neuron.serving.chat.audio import StreamEncoder
from support.chromium import chromium

RATE = 24000
# How many seconds each format may add: a lossy codec has a delay, and fills its last frame.
PADDING = {"wav": 0, "flac": 0, "opus": 0.01, "mp3": 0.07, "aac": 0.09}
DURATIONS = """async (data) => {
  const bytes = Uint8Array.from(atob(data), (each) => each.charCodeAt(0));
  const player = new Audio(URL.createObjectURL(new Blob([bytes])));
  await new Promise((resolve, reject) => { player.onloadedmetadata = resolve; player.onerror = reject; });
  const decoded = await new OfflineAudioContext(1, 1, 24000).decodeAudioData(bytes.buffer);
  return [player.duration, decoded.duration];
}"""


def voice(seconds):
    """Bursts of a buzz with hiss. It opens with silence, which misleads a guess from the first frames."""
    time = np.arange(round(seconds * RATE)) / RATE
    buzz = sum(np.sin(2 * np.pi * 150 * each * time) / each for each in range(1, 20))
    sound = 0.1 * buzz + 0.03 * np.random.default_rng(0).normal(size=len(time))
    return (sound * (np.sin(4 * np.pi * time) > -0.5) * (time > seconds / 8)).astype(np.float32)


def encode_stream(name, samples):
    encoder = FileEncoder(name)
    return b"".join(map(encoder.push, np.array_split(samples, 9))) + encoder.finish()


each_way = pytest.mark.parametrize("encode", [encode_stream, encode_file])
each_length = pytest.mark.parametrize("seconds", [0.24, 3.01, 20])


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        yield browser.new_page()


@each_way
@each_length
@pytest.mark.parametrize("name", PADDING)
def test_a_browser_shows_the_duration_and_decodes_it_all(tab, name, seconds, encode):
    for found in tab.evaluate(DURATIONS, base64.b64encode(encode(name, voice(seconds))).decode()):
        assert 0 <= round(found - seconds, 4) <= PADDING[name]


@each_way
@each_length
@pytest.mark.parametrize("name", ["wav", "flac", "opus", "mp3"])  # libsndfile has no AAC
def test_soundfile_reads_it_all(name, seconds, encode):
    with soundfile.SoundFile(io.BytesIO(encode(name, voice(seconds)))) as file:
        assert (file.samplerate, file.frames) == (RATE, len(file.read()))
        assert 0 <= round(file.frames / RATE - seconds, 4) <= PADDING[name]


@each_way
@pytest.mark.parametrize("name", ["wav", "flac", "opus", "mp3"])
def test_a_speech_with_no_sound_is_still_a_file(name, encode):
    samples, _ = soundfile.read(io.BytesIO(encode(name, np.empty(0, np.float32))))
    assert len(samples) < RATE / 4 and np.abs(samples).max(initial=0) < 1e-3


def band_decibels(samples, rate):
    """The energy in each kilohertz up to 11."""
    energy, hertz = np.abs(np.fft.rfft(samples)) ** 2, np.fft.rfftfreq(len(samples), 1 / rate)
    return 10 * np.log10(np.bincount((hertz // 1000).astype(int), energy)[:11] / len(samples) / rate)


@each_way
@pytest.mark.parametrize("name", ["mp3", "opus", "aac"])
def test_a_lossy_format_keeps_the_voices_band(name, encode):
    with av.open(io.BytesIO(encode(name, sent := voice(3)))) as file:
        frames = list(file.decode(audio=0))
    heard = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    assert band_decibels(heard, frames[0].sample_rate) == pytest.approx(band_decibels(sent, RATE), abs=1)


@pytest.mark.parametrize("name", ["pcm", "wav", "mp3", "opus", "aac"])
def test_most_bytes_are_ready_before_the_end(name):
    encoder = FileEncoder(name)
    assert len(encoder.push(voice(2))) > 5 * len(encoder.finish())


@pytest.mark.parametrize("name", ["flac", "opus", "mp3"])
def test_the_pieces_of_a_streamed_chat_join_into_a_file(name):
    encoder = StreamEncoder(name)
    data = "".join(map(encoder.push, np.array_split(voice(2), 9))) + encoder.finish()
    samples, _ = soundfile.read(io.BytesIO(base64.b64decode(data)))
    assert 0 <= round(len(samples) / RATE - 2, 4) <= PADDING[name]
