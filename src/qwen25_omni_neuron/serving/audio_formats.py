"""Speech in the formats that OpenAI's clients ask for, encoded as it is made."""

import io
import struct
from typing import cast

import av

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
UNKNOWN_LENGTH = 0x7FFFFFF0  # players read a WAV with such a header to the end of the pipe


class _Pipe:
    """It cannot seek, so FFmpeg never goes back to bytes that have been sent."""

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
        self._container = av.open(output, "w", format=container, container_options=options)
        self._stream = cast(av.AudioStream, self._container.add_stream(codec, SAMPLE_RATE, layout="mono"))
        self._container.start_encoding()
        self._written = 0

    def write(self, samples: Samples) -> None:
        if len(samples):
            frame = av.AudioFrame.from_ndarray(as_pcm16(samples)[None], format="s16", layout="mono")
            frame.sample_rate, frame.pts = SAMPLE_RATE, self._written
            self._written += len(samples)
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        self._container.mux(self._stream.encode(None))
        self._container.close()


def wav_header(data_bytes: int = UNKNOWN_LENGTH) -> bytes:
    """Opens a 16-bit mono WAV. The `wave` module cannot stream: it seeks back to the header as it closes."""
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
    """Encodes speech piece by piece. The pieces join into one file, which a player can start on at once."""

    def __init__(self, name: str) -> None:
        self._pipe = _Pipe()
        self._compressor = _Compressor(name, self._pipe) if name in _COMPRESSED else None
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
        return self._pipe.take()
