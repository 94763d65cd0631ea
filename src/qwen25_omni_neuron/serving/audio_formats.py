"""Speech in the formats that OpenAI's clients ask for, encoded as it is made."""

import io
import struct
from typing import cast

import av
import numpy as np

from qwen25_omni_neuron.components.vocoder.runner import SAMPLE_RATE
from qwen25_omni_neuron.engine.outputs import Samples, as_pcm16

# For each: the container and the codec.
_COMPRESSED = {
    "mp3": ("mp3", "libmp3lame"),
    "flac": ("flac", "flac"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
}
MEDIA_TYPES = {
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "mp3": "audio/mpeg",
    "flac": "audio/flac",
    "opus": "audio/ogg",
    "aac": "audio/aac",
}
# A FLAC opens with its length. Without it, libsndfile cannot read the file and browsers show no duration.
SENT_WHOLE = ("flac",)
_MP3_BIT_RATE = 64_000  # at the default of 32,000, LAME drops all above 8.5 kHz
# ADTS states no length, so players guess it from the sizes of the first frames, and silence makes tiny ones.
# Frames are therefore filled to a size that few exceed. It makes 120 kbit/s, of which sound takes about 64.
_AAC_FRAME_BYTES, _ADTS_HEADER_BYTES = 640, 7
UNKNOWN_LENGTH = 0x7FFFFFF0  # players read a WAV with such a header to the end of the pipe


class _Pipe:
    """An output buffer with no `seek`, so that FFmpeg never rewrites bytes that have been sent."""

    def __init__(self) -> None:
        self.data = bytearray()

    def write(self, data: bytes) -> int:
        self.data += data
        return len(data)

    def take(self) -> bytes:
        data, self.data = bytes(self.data), bytearray()
        return data


class _Compressor:
    def __init__(self, name: str, output: "_Pipe | io.BytesIO") -> None:
        container, codec = _COMPRESSED[name]
        options = {"flush_packets": "1"}
        if container == "ogg":  # by default, it holds a second of sound before it writes a page
            options["page_duration"] = "20000"
        if container == "mp3":  # libsndfile would count the tag's bytes as sound
            options["id3v2_version"] = "0"
        self._container = av.open(output, "w", format=container, container_options=options)
        self._stream = cast(av.AudioStream, self._container.add_stream(codec, SAMPLE_RATE, layout="mono"))
        if container == "mp3":
            self._stream.bit_rate = _MP3_BIT_RATE
        self._container.start_encoding()
        self._written = 0
        self._fills_frames, self._bytes_short = container == "adts", 0

    def write(self, samples: Samples) -> None:
        if len(samples):
            frame = av.AudioFrame.from_ndarray(as_pcm16(samples)[None], format="s16", layout="mono")
            frame.sample_rate, frame.pts = SAMPLE_RATE, self._written
            self._written += len(samples)
            self._encode(frame)

    def close(self) -> None:
        if not self._written:  # a compressed file with no frame cannot be opened
            self.write(np.zeros(SAMPLE_RATE // 10, np.float32))
        self._encode(None)
        self._container.close()

    def _encode(self, frame: av.AudioFrame | None) -> None:
        for packet in self._stream.encode(frame):
            self._container.mux(self._filled(packet) if self._fills_frames else packet)

    def _filled(self, packet: av.Packet) -> av.Packet:
        """Fills an AAC frame to the common size. The frames after one that is too large make up for it."""
        self._bytes_short += _AAC_FRAME_BYTES - _ADTS_HEADER_BYTES - packet.size
        filler = _aac_filler(self._bytes_short)
        self._bytes_short -= len(filler)
        filled = av.Packet(filler + bytes(packet))
        filled.stream, filled.time_base = self._stream, packet.time_base
        filled.pts, filled.dts = packet.pts, packet.dts
        return filled


def _aac_filler(size: int) -> bytes:
    """Returns `size` bytes of AAC's fill elements, which decoders skip, or none if `size` is under 7."""
    if size < 7:
        return b""
    bits = ""
    for index in range(8):  # each opens with 7 bits, so it takes eight to end on a whole byte
        count = (size - 7 + index) // 8
        # The element's type, a count of 4 bits, and zeros. From 15 on, the first byte extends the count.
        bits += f"110{count:04b}" if count < 15 else f"1101111{count - 15:08b}"
        bits += "0" * 8 * (count if count < 15 else count - 1)
    return int(bits, 2).to_bytes(size)


def wav_header(data_bytes: int = UNKNOWN_LENGTH) -> bytes:
    """Returns a 16-bit mono WAV header. The `wave` module cannot stream, as it seeks back when it closes."""
    pcm_mono_16_bit = struct.pack("<IHHIIHH", 16, 1, 1, SAMPLE_RATE, 2 * SAMPLE_RATE, 2, 16)
    total, data = struct.pack("<I", 36 + data_bytes), struct.pack("<I", data_bytes)
    return b"RIFF%sWAVEfmt %sdata%s" % (total, pcm_mono_16_bit, data)


def encode_file(name: str, samples: Samples) -> bytes:
    """Encodes speech as a complete file, whose header has its length."""
    if name not in _COMPRESSED:
        data = as_pcm16(samples).tobytes()
        return wav_header(len(data)) + data if name == "wav" else data
    compressor = _Compressor(name, file := io.BytesIO())
    compressor.write(samples)
    compressor.close()
    return file.getvalue()


class FileEncoder:
    """Encodes speech piece by piece. The pieces join into one file, which a player can start on at once.

    A format in `SENT_WHOLE` gives all of its bytes at the end.
    """

    def __init__(self, name: str) -> None:
        self._pipe = _Pipe()
        self._held = io.BytesIO() if name in SENT_WHOLE else None
        self._compressor = _Compressor(name, self._held or self._pipe) if name in _COMPRESSED else None
        if name == "wav":
            self._pipe.write(wav_header())

    def push(self, samples: Samples) -> bytes:
        """Adds samples, and returns the bytes that are ready."""
        if self._compressor:
            self._compressor.write(samples)
        else:
            self._pipe.write(as_pcm16(samples).tobytes())
        return self._pipe.take()

    def finish(self) -> bytes:
        """Returns the remaining bytes."""
        if self._compressor:
            self._compressor.close()
        return self._held.getvalue() if self._held else self._pipe.take()
