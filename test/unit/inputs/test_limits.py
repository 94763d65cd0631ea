"""Input past a limit is refused before it costs, whether or not its header tells the truth."""

import gzip
import io
import os

import numpy as np
import pytest
from PIL import Image, ImageFile

from qwen25_omni_neuron import InputError
from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.audio import reading as audio
from qwen25_omni_neuron.inputs.audio.reading import read_audio
from qwen25_omni_neuron.inputs.image.reading import read_image
from qwen25_omni_neuron.inputs.sources.opening import open_container, open_file
from support.files import (
    encoded_bytes,
    image_bytes,
    item,
    movie_bytes,
    pcm_bytes,
    png_claiming,
    refusal,
    web_server,
)
from support.media import picture, sound


def past_limit(read, kind, source, **options):
    return refusal(read, item(kind, source, **options), "limit_exceeded")


def test_claimed_pixels_are_refused_unread(monkeypatch):
    data = png_claiming(50_000, 50_000)
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    assert "50,000 x 50,000" in past_limit(read_image, "image", data)
    past_limit(read_image, "image", np.broadcast_to(np.uint8(0), (50_000, 50_000, 3)))


def test_pillows_own_limit_does_not_refuse_a_photo(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert read_image(item("image", image_bytes(picture(), "JPEG"))).size == picture().size


def test_a_videos_frames_have_the_same_limit(monkeypatch):
    def decode(video):
        with open_container(video) as container:
            list(container.decode(video=0))

    monkeypatch.setattr(limits, "MAX_PIXELS", 1000)
    assert "1,000 pixels" in refusal(decode, item("video", movie_bytes([(0, sound())])))


def test_a_huge_file_is_refused_unread(tmp_path):
    (tmp_path / "sparse").touch()
    for kind, limit in [("image", limits.MAX_IMAGE_BYTES), ("video", limits.MAX_BYTES)]:
        os.truncate(tmp_path / "sparse", limit)
        open_file(item(kind, tmp_path / "sparse")).close()
        os.truncate(tmp_path / "sparse", limit + 1)
        assert f"{limit:,}" in past_limit(open_file, kind, tmp_path / "sparse")


def test_copies_stop_at_their_limit(monkeypatch):
    def endless(handler):
        handler.begin(200)
        while not handler.server.closing.is_set():
            handler.wfile.write(bytes(1000))

    def zipped(handler):
        handler.begin(200, **{"Content-Encoding": "gzip"})
        handler.wfile.write(gzip.compress(bytes(10**5)))

    monkeypatch.setattr(limits, "MAX_COPIED_BYTES", 5000)
    with web_server() as server:
        server.routes = {"/endless": endless, "/zipped": zipped}
        server.routes["/claimed"] = lambda handler: handler.begin(200, **{"Content-Length": 5001})
        urls = [server.url + path for path in server.routes]
        for source in (*urls, io.BytesIO(bytes(5001)), "data:;base64," + "A" * 8000):
            assert "5,000 bytes" in past_limit(open_file, "video", source)


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\nSlow: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_a_trickle_runs_out_of_time(monkeypatch, start):
    def trickle(handler):
        handler.wfile.write(start)
        while not handler.server.closing.wait(0.01):
            handler.wfile.write(b"a")

    monkeypatch.setattr(limits, "DOWNLOAD_SECONDS", 0.2)
    with web_server() as server:
        server.routes["/a"] = trickle
        assert "0.2 s" in past_limit(open_file, "video", f"{server.url}/a")


def test_a_silent_server_is_given_up(monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.1)
    with web_server() as server:
        server.routes["/a"] = lambda handler: server.closing.wait()
        assert "in time" in refusal(open_file, item("video", f"{server.url}/a"), "download_failed")


def test_long_sound_is_refused_but_a_part_of_it_is_not(monkeypatch):
    monkeypatch.setattr(limits, "MAX_AUDIO_SECONDS", 2)
    stated, unstated = pcm_bytes(sound(3)), encoded_bytes(sound(3, 48000), 48000, "webm", "libopus")
    for source in (stated, unstated, sound(3)):
        assert "audio_start" in past_limit(read_audio, "audio", source)
        assert len(read_audio(item("audio", source, audio_start=1, audio_end=2))) == 16000
    monkeypatch.delattr(audio, "read_track")
    past_limit(read_audio, "audio", stated)


def test_a_gap_of_days_is_not_filled():
    assert "longer than" in past_limit(read_audio, "video", movie_bytes([(0, sound()), (10**5, sound())]))


def test_rates_and_channels():
    assert "1 Hz" in past_limit(read_audio, "audio", sound(), sample_rate=1)
    assert "100 Hz" in past_limit(read_audio, "audio", pcm_bytes(sound(), 100))
    assert "128 channels" in past_limit(read_audio, "audio", np.zeros((128, 3000)))


def test_many_clips_are_refused_once_their_sum_passes_the_limit(make_builder, standin_folder, monkeypatch):
    monkeypatch.setattr("qwen25_omni_neuron.inputs.prompt.media._MOST_SOUND_TOKENS", 60)
    clip = {"type": "audio", "audio": np.zeros(16000, np.float32)}
    builder = make_builder(standin_folder)
    assert builder.build([{"role": "user", "content": [clip] * 2}]).count("audio") == 50
    with pytest.raises(InputError, match=r"content\[2\] takes the conversation's sound past"):
        builder.build([{"role": "user", "content": [clip] * 9}])
