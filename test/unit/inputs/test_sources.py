"""Every source gives the same bytes, once, and only from where it may."""

import base64
import gzip
import io
import os
import pickle
import threading
from urllib.parse import quote_from_bytes

import numpy as np
import pytest

from qwen25_omni_neuron.inputs.access import Access
from qwen25_omni_neuron.inputs.audio.reading import read_audio
from qwen25_omni_neuron.inputs.image.reading import read_image
from qwen25_omni_neuron.inputs.sources.opening import open_file
from support.files import image_bytes, item, pcm_bytes, refusal, web_server
from support.media import picture, sound, write_wav

DATA = image_bytes(picture(28, 28))


@pytest.fixture
def server():
    with web_server() as server:
        server.routes["/a"] = DATA
        yield server


def read(source):
    with open_file(source) as file:
        return file.read()


def test_every_source_gives_the_same_bytes(tmp_path, server):
    path, escaped = tmp_path / "é #1?.txt", tmp_path / "a%20b"
    path.write_bytes(DATA)
    escaped.write_bytes(DATA)
    server.routes["/moved"] = "/a"
    for source in [
        *(path, str(path), path.as_uri(), f"file://{path}", f"file://localhost{path}", f"file://{escaped}"),
        *(DATA, bytearray(DATA), memoryview(DATA), io.BytesIO(DATA)),
        f"data:image/png;base64,{base64.encodebytes(DATA).decode()}",
        f"DATA:;base64,{base64.urlsafe_b64encode(DATA).decode().rstrip('=')}",
        f"data:,{quote_from_bytes(DATA)}",
        *(f"{server.url}/a", f"{server.url}/moved"),
    ]:
        assert read(item("image", source)) == DATA, source


def test_content_decides_the_format(tmp_path):
    (tmp_path / "a.wav").write_bytes(DATA)
    assert read_image(item("image", tmp_path / "a.wav")).size == (28, 28)
    for name in ("a.png", "a.m3u8", "a.ul"):
        (tmp_path / name).write_bytes(pcm_bytes(sound()))
        assert np.array_equal(read_audio(item("audio", tmp_path / name)), sound())


def test_an_open_file_is_read_whole_and_left_as_it_was():
    file = io.BytesIO(DATA)
    file.seek(7)
    assert read(item("image", file)) == DATA and file.tell() == 7


def test_a_stream_serves_every_item_that_holds_it():
    reader, writer = os.pipe()
    os.write(writer, DATA)
    os.close(writer)
    with os.fdopen(reader, "rb") as stream:
        assert read(item("video", stream)) == read(item("video", stream)) == DATA


def test_a_named_pipe_is_read_once(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=(DATA,), daemon=True).start()
    video = item("video", tmp_path / "pipe")
    assert read(video) == read(video) == DATA


def test_a_url_is_fetched_once_and_readers_keep_their_places(server):
    server.routes["/large"] = data = np.random.default_rng(0).bytes(5 * 2**20)
    video = item("video", f"{server.url}/large")
    with open_file(video) as first, open_file(video) as second:
        assert first.read(9) == data[:9] and second.read() == data and first.read() == data[9:]
    assert server.seen == ["/large"]


def test_a_compressed_reply(server):
    def reply(handler):
        handler.begin(200, **{"Content-Encoding": "gzip"})
        handler.wfile.write(gzip.compress(DATA))

    server.routes["/zipped"] = reply
    assert read(item("image", f"{server.url}/zipped")) == DATA


def test_unusable_sources(tmp_path):
    closed = io.BytesIO(DATA)
    closed.close()
    for source, code, words in [
        (tmp_path / "missing", "media_not_found", "does not exist"),
        (tmp_path, "invalid_media", "a folder"),
        (b"", "invalid_media", "empty"),
        ("a\0b", "invalid_media", "cannot be opened"),
        (closed, "invalid_media", "closed"),
        ("data:;base64,@@@@", "invalid_media", "base64"),
        ("s3://bucket/key", "invalid_media", "not supported"),
        ("http://", "download_failed", "not a valid"),
        (io.StringIO("a"), "invalid_message", "'rb'"),
        (3, "invalid_message", "int"),
    ]:
        assert words in refusal(read, item("image", source), code)


def test_failed_downloads(server, tmp_path):
    def cut(handler):
        handler.begin(200, **{"Content-Length": len(DATA)})
        handler.wfile.write(DATA[:50])

    (tmp_path / "a").write_bytes(DATA)
    server.routes |= {"/loop": "/loop", "/cut": cut, "/busy": lambda handler: handler.begin(503)}
    server.routes["/local"] = (tmp_path / "a").as_uri()
    for path, words in [("loop", "redirects"), ("cut", "broke off"), ("busy", "503"), ("local", "not a")]:
        message = refusal(read, item("image", f"http://me:secret@{server.host}/{path}"), "download_failed")
        assert words in message and "secret" not in message
    assert "404" in refusal(read, item("image", f"{server.url}/none"), "media_not_found")


def test_only_allowed_folders_are_read(tmp_path):
    shared, private = tmp_path / "media", tmp_path / "media-private"
    for folder in (shared, private):
        folder.mkdir()
        (folder / "a").write_bytes(DATA)
    (shared / "link").symlink_to(private / "a")
    (tmp_path / "alias").symlink_to(shared)
    access = pickle.loads(pickle.dumps(Access(folders=(tmp_path / "alias",), hosts=())))
    assert read(item("image", shared / "a", access)) == read(item("image", DATA, access)) == DATA
    for source in [
        *(private / "a", private / "missing", shared / "link", shared / "../media-private/a"),
        f"file://{shared}/%2E%2E/media-private/a",
    ]:
        refusal(read, item("image", source, access), "media_not_allowed")
    refusal(read, item("image", shared / "a", Access(folders=())), "media_not_allowed")
    os.mkfifo(shared / "pipe")
    assert "not a regular file" in refusal(read, item("image", shared / "pipe", access))


def test_only_allowed_hosts_are_contacted(server):
    with web_server() as other:
        other.routes["/a"] = DATA
        server.routes["/away"] = f"{other.url}/a"
        access = Access(hosts=(server.host,))
        assert read(item("image", f"{server.url}/a", access)) == DATA
        for url in (f"{other.url}/a", f"{server.url}/away", f"http://{server.host}@{other.host}/a"):
            refusal(read, item("image", url, access), "media_not_allowed")
        refusal(read, item("image", f"{other.url}/a", Access(hosts=())), "media_not_allowed")
        assert other.seen == []
        assert read(item("image", f"{server.url}/away", Access(hosts=("127.0.0.1",)))) == DATA


def test_a_playlist_leads_nowhere(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.routes["/a.wav"] = write_wav(tmp_path / "a.wav").read_bytes()
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{server.url}/a.wav\n#EXT-X-ENDLIST\n"
    for name, text in [("a.m3u8", playlist), ("a.ffconcat", "ffconcat version 1.0\nfile a.wav\n")]:
        (tmp_path / name).write_text(text)
        refusal(read_audio, item("audio", name))
    assert server.seen == []
