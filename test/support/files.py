"""Files as people have them, a web server on loopback, and items that hold them."""

import io
import struct
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import pytest
import soundfile

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.access import Access
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from support.media import picture, sound


def item(kind, source, access=None, **options):
    return MediaItem(kind, source, options, "messages[0].content[0]", access=access or Access())


def refusal(read, refused, code="invalid_media"):
    """The error's message, once it is known to have this code and to name the item."""
    with pytest.raises(InputError) as caught:
        read(refused)
    assert caught.value.code == code, caught.value
    assert refused.name in str(caught.value)
    return str(caught.value)


def image_bytes(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def png_claiming(width, height):
    data = image_bytes(picture())
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def pcm_bytes(samples, rate=16000, format="WAV", subtype="FLOAT"):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=format)
    return file.getvalue()


def encoded_bytes(samples, rate, format, codec, **tags):
    file = io.BytesIO()
    with av.open(file, "w", format) as container:
        container.metadata.update(tags)
        stream = container.add_stream(codec, rate=rate, layout="mono")
        container.mux(stream.encode(_frame(samples, rate, 0)) + stream.encode())
    return file.getvalue()


def movie_bytes(pieces, picture_start=0, rate=16000):
    """An MKV with 2 s of pictures, and lossless sound from pairs of a time and its samples."""
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        video = container.add_stream("mpeg4", rate=10, width=64, height=48, pix_fmt="yuv420p")
        audio = container.add_stream("pcm_s16le", rate=rate, layout="mono")
        for index in range(20):
            frame = av.VideoFrame.from_image(picture(64, 48, index))
            frame.pts = round(10 * picture_start) + index
            container.mux(video.encode(frame))
        container.mux(video.encode())
        for time, samples in pieces:
            container.mux(audio.encode(_frame(samples, rate, round(time * rate))))
    return file.getvalue()


def tracks_bytes(default):
    """An MKV with three sound tracks, each of which holds the `sound` whose seed is its index."""
    with av.open(file := io.BytesIO(), "w", "matroska") as container:
        streams = [container.add_stream("pcm_s16le", rate=16000, layout="mono") for _ in range(3)]
        streams[default].disposition = av.stream.Disposition.default.value
        for stream, language in zip(streams, ("eng", "deu", "fra"), strict=True):
            stream.metadata["language"] = language
        for seed, stream in enumerate(streams):
            container.mux(stream.encode(_frame(sound(0.3, seed=seed), 16000, 0)) + stream.encode())
    return file.getvalue()


def _frame(samples, rate, position):
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None]), "fltp", "mono")
    frame.sample_rate, frame.pts = rate, position
    return frame


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        route = self.server.routes.get(self.path)
        if callable(route):
            route(self)
        elif isinstance(route, str):
            self.begin(302, Location=route)
        elif route is None:
            self.begin(404)
        else:
            self.begin(200, **{"Content-Length": len(route), "Content-Type": "text/plain"})
            self.wfile.write(route)

    def begin(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextmanager
def web_server():
    """`.routes` maps a path to bytes, a redirect's target or a function. `.seen` lists the requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        server.routes, server.seen, server.closing = {}, [], threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        server.handle_error = lambda *arguments: None  # clients hang up on purpose
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def ruined(data, chosen, **stream):
    """The file with the packets in the slice `chosen` overwritten."""
    with av.open(io.BytesIO(data)) as container:
        packets = [bytes(packet) for packet in container.demux(**stream) if packet.size]
    position = 0
    for index, packet in enumerate(packets):
        position = data.index(packet, position)
        if index in range(len(packets))[chosen]:
            data = data[:position] + b"\x55" * len(packet) + data[position + len(packet) :]
        position += len(packet)
    return data
