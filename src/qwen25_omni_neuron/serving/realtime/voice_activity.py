"""Silero's voice activity detector, on a thread of its own."""

import asyncio
import copy
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import distribution
from typing import Any

import numpy as np
import soxr
import torch

from qwen25_omni_neuron.components.vocoder.threads import CoreShare, follow_share
from qwen25_omni_neuron.serving.realtime.formats import Format

WINDOW_MS = 32  # the only length that the model takes
HIGHEST_RATE = 16000

_THREAD = ThreadPoolExecutor(1, "voice-activity")


class VoiceActivity:
    """Follows one stream of sound."""

    def __init__(self, form: Format) -> None:
        self._format, self._rate = form, min(form.rate, HIGHEST_RATE)
        self._model: Any = None

    async def chances(self, data: bytes) -> list[float]:
        """The chance that someone speaks, in each of the next whole windows."""
        return await asyncio.wrap_future(_THREAD.submit(self._chances, data))

    @torch.no_grad()
    def _chances(self, data: bytes) -> list[float]:
        self._model = self._model or copy.deepcopy(_silero())  # it keeps the stream's state
        samples = self._format.decode(data).astype(np.float32) / 2**15
        # Each window is resampled alone, so the result cannot depend on how the stream was cut into events.
        windows = samples.reshape(-1, self._format.rate * WINDOW_MS // 1000)
        resampled = (soxr.resample(each, self._format.rate, self._rate, "LQ") for each in windows)
        with (share := CoreShare()).applied():
            share.set(1)  # more threads would only spin, on the vocoder's cores
            follow_share()
            return [float(self._model(torch.from_numpy(each), self._rate)) for each in resampled]


@cache
def _silero() -> Any:
    warnings.filterwarnings("ignore", r"`torch\.jit\.load` is")  # deprecated, which no user can cure
    # Importing the package would limit the whole process to one PyTorch thread.
    return torch.jit.load(
        str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit"))
    ).eval()
