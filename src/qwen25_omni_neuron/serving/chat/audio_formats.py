"""Speech in the formats that OpenAI's clients ask for, encoded as it is made."""

import base64
import io
import wave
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
FORMATS = ("wav", "pcm16", *_COMPRESSED)


class _Pipe:
    """It cannot seek, so FFmpeg never goes back to bytes that have been sent."""

    def __init__(self) -> None:
        self.data = bytearray()

    def write(self, data: bytes) -> int:
        self.data += data
        return len(data)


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


def encode_whole(name: str, samples: Samples) -> str:
    """Encodes speech as a complete file, in base64."""
    file = io.BytesIO()
    if name == "pcm16":
        file.write(as_pcm16(samples).tobytes())
    elif name == "wav":
        with wave.open(file, "wb") as wav:
            wav.setparams((1, 2, SAMPLE_RATE, len(samples), "NONE", ""))
            wav.writeframes(as_pcm16(samples).tobytes())
    else:
        compressor = _Compressor(name, file)
        compressor.write(samples)
        compressor.close()
    return base64.b64encode(file.getvalue()).decode()


class StreamEncoder:
    """Encodes speech piece by piece. Streamed `wav` is headerless PCM, as Qwen's clients expect."""

    def __init__(self, name: str) -> None:
        self._pipe = _Pipe()
        self._compressor = _Compressor(name, self._pipe) if name in _COMPRESSED else None

    def push(self, samples: Samples) -> str:
        """Adds samples, and returns in base64 the bytes that are ready."""
        if self._compressor:
            self._compressor.write(samples)
        else:
            self._pipe.write(as_pcm16(samples).tobytes())
        # Whole samples and no base64 padding, because clients join the strings before they decode them.
        return self._take(len(self._pipe.data) // 6 * 6)

    def finish(self) -> str:
        """Returns the remaining bytes, in base64."""
        if self._compressor:
            self._compressor.close()
        return self._take(len(self._pipe.data))

    def _take(self, count: int) -> str:
        data, self._pipe.data = self._pipe.data[:count], self._pipe.data[count:]
        return base64.b64encode(data).decode()
