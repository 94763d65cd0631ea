"""Downloads wait apart from the media workers, under the limits of any other download."""

import asyncio
import base64
import io
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import httpx
import pytest

from qwen25_omni_neuron.errors import OmniError
from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.serving.media_workers import downloads
from qwen25_omni_neuron.serving.transcription.request import parse_fields
from qwen25_omni_neuron.serving.transcription.run import transcribe
from qwen25_omni_neuron.transcription.formats import as_json
from support.builds import user
from support.files import image_bytes, pcm_bytes, web_server
from support.media import picture, sound
from support.serving import running_server, unread_request
from support.spying import wait_until

PICTURE = image_bytes(picture())
INLINE = {"image_url": f"data:;base64,{base64.b64encode(PICTURE).decode()}"}
PLACES = 3


@pytest.fixture(scope="module")
def site():
    with web_server() as site:
        site.routes["/picture"] = PICTURE
        yield site


@pytest.fixture(scope="module")
def server(compiled, site):
    with (
        patch.object(downloads, "MAX_DOWNLOADING", PLACES),
        running_server(compiled, allowed_hosts=(site.host,), decode_workers=1) as running,
    ):
        yield running


@pytest.fixture
def released(site):
    """The site's /slow and /slow-sound answer once this event is set."""
    released = threading.Event()

    def slowly(handler):
        released.wait()
        handler.begin(200)
        handler.wfile.write(pcm_bytes(sound()) if "sound" in handler.path else PICTURE)

    site.seen.clear()
    site.routes |= {"/slow": slowly, "/slow-sound": slowly}
    with patch.object(limits, "STALL_SECONDS", 600):
        yield released
    released.set()


def ask(server, part):
    body = {"messages": user(part), "max_tokens": 2}
    return httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=120)


def test_slow_downloads_occupy_no_worker_and_are_bounded(server, site, released):
    slow = f"{site.url}/slow"
    parts = [{"image_url": slow}, {"video": [f"{site.url}/picture", slow]}] * 2
    with ThreadPoolExecutor(len(parts)) as clients:
        try:
            waiting = [clients.submit(ask, server, part) for part in parts]
            wait_until(
                lambda: server.service.admission.demand == len(parts) and site.seen.count("/slow") >= PLACES
            )
            inline = ask(server, INLINE)
            assert inline.status_code == 200
            assert site.seen.count("/slow") == PLACES
        finally:
            released.set()
    assert [each.result().status_code for each in waiting] == [200] * len(parts)
    assert waiting[0].result().json()["choices"] == inline.json()["choices"]
    assert site.seen.count("/slow") == len(parts), "no worker fetched a URL again"


def test_a_slow_recording_occupies_no_worker(server, site, released):
    work = transcribe(server.service, f"{site.url}/slow-sound", parse_fields({}))
    transcript = asyncio.run_coroutine_threadsafe(work, server.loop)  # as a batch does: a form names no URL
    wait_until(lambda: site.seen)
    assert ask(server, INLINE).status_code == 200
    released.set()
    assert as_json(transcript.result())["usage"]["input_token_details"]["audio_tokens"] == 25


@pytest.mark.parametrize(
    ("limit", "value", "path", "said"),
    [("DOWNLOAD_SECONDS", 0.2, "slow", "0.2 s"), ("MAX_IMAGE_BYTES", 10, "picture", "10 bytes")],
)
def test_the_limits_hold(server, site, released, monkeypatch, limit, value, path, said):
    monkeypatch.setattr(limits, limit, value)
    error = ask(server, {"video": [f"{site.url}/{path}"] * 2}).json()["error"]
    assert error["code"] == "limit_exceeded" and said in error["message"] and path in error["message"]


def test_a_tmpdir_that_cannot_be_written_is_the_servers_fault(server, site, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "removed"))
    replies = [ask(server, {"image_url": f"{site.url}/picture"})]
    for size in (100, 2 << 20):  # the parser keeps a small upload in memory
        replies.append(
            httpx.post(f"{server.url}/v1/audio/transcriptions", files={"file": bytes(size)}, timeout=120)
        )
    assert [(each.status_code, each.json()["error"]["code"]) for each in replies] == [
        (500, "cannot_write")
    ] * 3
    assert caplog.text.count("Set TMPDIR") == 3


@pytest.mark.parametrize("as_url", [True, False], ids=["data URL", "open file"])
def test_a_full_tmpdir_is_not_blamed_on_a_large_image(omni, monkeypatch, as_url):
    data = PICTURE + bytes(5 << 20)
    source = f"data:;base64,{base64.b64encode(data).decode()}" if as_url else io.BytesIO(data)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: io.FileIO("/dev/full", "r+"))
    with pytest.raises(OmniError, match=r"No space left.*TMPDIR") as error:
        omni.count(user({"image": source}))
    assert (type(error.value), error.value.code) == (OmniError, "cannot_write")


def test_a_client_that_leaves_ends_its_download_and_leaves_no_file(server, site, tmp_path, monkeypatch):
    began, ended = threading.Event(), threading.Event()

    def endless(handler):
        handler.begin(200)
        began.set()
        try:
            while not site.closing.wait(0.01):
                handler.wfile.write(b"a")
        finally:
            ended.set()

    site.routes["/endless"] = endless
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with unread_request(server.url, {"messages": user({"image_url": f"{site.url}/endless"})}):
        wait_until(began.is_set)
        assert any(tmp_path.iterdir())
    wait_until(
        lambda: ended.is_set() and server.service.admission.demand == 0 and not any(tmp_path.iterdir())
    )
