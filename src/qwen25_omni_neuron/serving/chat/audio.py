"""A chat completion's speech, in base64."""

import base64

from qwen25_omni_neuron.engine.outputs import Samples
from qwen25_omni_neuron.serving.audio_formats import FileEncoder, encode_file

FORMATS = ("wav", "pcm16", "mp3", "flac", "opus", "aac")


def encode_whole(name: str, samples: Samples) -> str:
    """Encodes speech as a complete file."""
    return base64.b64encode(encode_file("pcm" if name == "pcm16" else name, samples)).decode()


class StreamEncoder:
    """Encodes speech piece by piece. Streamed `wav` is headerless PCM, as Qwen's clients expect."""

    def __init__(self, name: str) -> None:
        self._encoder, self._held = FileEncoder("pcm" if name in ("wav", "pcm16") else name), b""

    def push(self, samples: Samples) -> str:
        """Adds samples, and returns what is ready."""
        data = self._held + self._encoder.push(samples)
        # Whole samples and no base64 padding, because clients join the strings before they decode them.
        ready = len(data) // 6 * 6
        self._held = data[ready:]
        return base64.b64encode(data[:ready]).decode()

    def finish(self) -> str:
        """Returns what remains."""
        return base64.b64encode(self._held + self._encoder.finish()).decode()
