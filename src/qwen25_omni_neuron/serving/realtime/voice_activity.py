"""Silero's voice activity detector, on a thread of its own."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import av
import numpy as np

from qwen25_omni_neuron.engine.outputs import Samples
from qwen25_omni_neuron.serving.onnx import open_onnx
from qwen25_omni_neuron.serving.realtime.formats import Format

WINDOW_MS = 32  # the only length that the model takes
CONTEXT_MS = 4  # of the previous window, which the model takes before each window
HIGHEST_RATE = 16000
# More than FFmpeg's resampler holds back. soxr's holds back whole windows, which would delay a turn.
LAG_MS = 2

_THREAD = ThreadPoolExecutor(1, "voice-activity")


class WindowResampler:
    """Resamples a stream continuously, and returns one window for each window of input."""

    def __init__(self, rate: int, wanted: int) -> None:
        self._rate, self._window = rate, wanted * WINDOW_MS // 1000
        self._resampler = av.AudioResampler("flt", "mono", wanted)
        self._ahead = np.zeros(wanted * LAG_MS // 1000, np.float32)

    def push(self, samples: Samples) -> Samples:
        """Takes whole windows, and returns them as [windows, samples], `LAG_MS` late."""
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate = self._rate
        made = (each.to_ndarray()[0] for each in self._resampler.resample(frame))
        count = len(samples) * 1000 // (self._rate * WINDOW_MS) * self._window
        windows, self._ahead = np.split(np.concatenate([self._ahead, *made]), [count])
        return windows.reshape(-1, self._window)


class VoiceActivity:
    """Runs the detector over one stream of sound, and keeps its state between calls."""

    def __init__(self, form: Format) -> None:
        self._format, self._rate = form, min(form.rate, HIGHEST_RATE)
        self._resampler = WindowResampler(form.rate, self._rate)
        self._state = np.zeros((2, 1, 128), np.float32)
        self._heard = np.zeros((1, self._rate * (CONTEXT_MS + WINDOW_MS) // 1000), np.float32)

    async def chances(self, data: bytes) -> list[float]:
        """The chance that someone speaks, in each of the next whole windows."""
        return await asyncio.wrap_future(_THREAD.submit(self._chances, data))

    def _chances(self, data: bytes) -> list[float]:
        return list(map(self._chance, self._resampler.push(self._format.as_floats(data))))

    def _chance(self, window: Samples) -> float:
        self._heard = np.concatenate([self._heard[:, len(window) :], window[None]], axis=1)
        inputs = {"input": self._heard, "state": self._state, "sr": np.array(self._rate)}
        chance, self._state = _silero().run(None, inputs)
        return float(chance.item())


@cache
def _silero() -> Any:
    # Importing the package would limit the whole process to one PyTorch thread.
    return open_onnx(Path(str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx"))))
