"""The forms in which sound crosses the socket: 24 kHz PCM, and G.711 for telephony."""

import base64
from dataclasses import dataclass
from typing import Any, Literal, cast

import av
import numpy as np
import soxr
from numpy.typing import NDArray

from qwen25_omni_neuron.components.vocoder.runner import SAMPLE_RATE
from qwen25_omni_neuron.engine.outputs import Samples, as_pcm16
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.speech.tempo import Tempo


@dataclass(frozen=True)
class Format:
    """Mono samples with no header."""

    codec: str  # FFmpeg's name
    rate: int
    sample_bytes: int

    @property
    def bytes_a_ms(self) -> int:
        """The size of a millisecond of sound."""
        return self.rate * self.sample_bytes // 1000

    def decode(self, data: bytes) -> NDArray[np.int16]:
        """Returns the samples. Half a sample at the end is left out."""
        if not (data := data[: len(data) // self.sample_bytes * self.sample_bytes]):
            return np.empty(0, np.int16)
        frames = self._context("r").decode(av.Packet(data))
        return np.concatenate([frame.to_ndarray()[0] for frame in frames])

    def as_floats(self, data: bytes) -> Samples:
        """Returns the samples from -1 to 1."""
        return (self.decode(data) / 2**15).astype(np.float32)

    def silence(self, milliseconds: int) -> bytes:
        """Returns encoded silence of this length."""
        return self.encode(np.zeros(self.rate * milliseconds // 1000, np.int16))

    def as_part(self, data: bytes) -> dict[str, Any]:
        """Returns the sound as a part of a message."""
        return {"type": "audio", "audio": self.decode(data), "sample_rate": self.rate}

    def encode(self, samples: NDArray[np.int16]) -> bytes:
        """Returns the bytes of these samples."""
        if not len(samples):
            return b""
        frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
        frame.sample_rate = self.rate
        return b"".join(map(bytes, self._context("w").encode(frame)))

    def _context(self, mode: Literal["r", "w"]) -> av.AudioCodecContext:
        context = cast(av.AudioCodecContext, av.CodecContext.create(self.codec, mode))
        context.sample_rate, context.layout, context.format = self.rate, "mono", "s16"
        return context


FORMATS = {
    "audio/pcm": Format("pcm_s16le", SAMPLE_RATE, 2),
    "audio/pcmu": Format("pcm_mulaw", 8000, 1),
    "audio/pcma": Format("pcm_alaw", 8000, 1),
}


class SpeechEncoder:
    """Converts one reply's speech to a speed and a format, a chunk at a time."""

    def __init__(self, wanted: Format, speed: float) -> None:
        self._format, self._tempo = wanted, Tempo(speed)
        self._resampler = soxr.ResampleStream(SAMPLE_RATE, wanted.rate, 1)

    def push(self, samples: Samples) -> bytes:
        """Returns the bytes that are ready."""
        return self._encode(self._tempo.push(samples), last=False)

    def finish(self) -> bytes:
        """Returns the remaining bytes."""
        return self._encode(self._tempo.finish(), last=True)

    def _encode(self, samples: Samples, last: bool) -> bytes:
        if self._format.rate != SAMPLE_RATE:
            samples = self._resampler.resample_chunk(samples, last).clip(-1, 1)
        return self._format.encode(as_pcm16(samples))


def from_base64(text: str, param: str) -> bytes:
    """Decodes the sound in an event."""
    try:
        data = base64.b64decode(text, validate=True)
    except ValueError:
        message = f"{param} is not base64. Encode the samples alone, with no prefix."
        raise HttpError(400, "invalid_audio", message, param) from None
    if data[:4] + data[8:12] == b"RIFFWAVE":
        message = f"{param} is a WAV file. Send its samples alone, in the session's input format and rate."
        raise HttpError(400, "invalid_audio", message, param)
    return data
