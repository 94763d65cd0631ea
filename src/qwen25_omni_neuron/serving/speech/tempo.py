"""Changes the speed of speech and keeps its pitch, with FFmpeg's `atempo`."""

from contextlib import suppress
from typing import cast

import av
import numpy as np

from qwen25_omni_neuron.components.vocoder.runner import SAMPLE_RATE
from qwen25_omni_neuron.engine.outputs import Samples

SLOWEST, FASTEST = 0.25, 4.0


class Tempo:
    """Stretches one speech, piece by piece. At a speed of 1 it changes no sample."""

    def __init__(self, speed: float) -> None:
        # One filter goes no lower than 0.5, and above 2 it skips samples.
        factors = [] if speed == 1 else [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2
        self._graph = graph = av.filter.Graph()
        source = graph.add_abuffer(sample_rate=SAMPLE_RATE, format="flt", layout="mono")
        filters = [graph.add("atempo", str(factor)) for factor in factors]
        graph.link_nodes(source, *filters, graph.add("abuffersink")).configure()

    def push(self, samples: Samples) -> Samples:
        """Adds samples, and returns those that are ready."""
        if len(samples):
            frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
            frame.sample_rate = SAMPLE_RATE
            self._graph.push(frame)
        return self._ready()

    def finish(self) -> Samples:
        """Returns the remaining samples."""
        self._graph.push(None)
        return self._ready()

    def _ready(self) -> Samples:
        pieces = [np.empty(0, np.float32)]
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                pieces.append(cast(av.AudioFrame, self._graph.pull()).to_ndarray()[0])
        return np.concatenate(pieces).clip(-1, 1)
