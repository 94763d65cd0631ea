"""Carries one request's events from the scheduler to its reader, and tracks how far ahead the speech is."""

import math
import queue
import time

import torch
from torch import Tensor

from qwen25_omni_neuron.components.vocoder.runner import SAMPLE_RATE
from qwen25_omni_neuron.engine.outputs import AudioChunk, Event, Samples, TextDelta
from qwen25_omni_neuron.errors import OmniError

MAX_UNREAD_SECONDS = 10  # past this the DiT waits for the reader. It holds no slot, so nobody else does.


class Outbox:
    def __init__(self) -> None:
        self.first_times: dict[str, float] = {}
        self._events: queue.SimpleQueue[Event | OmniError | None] = queue.SimpleQueue()
        self._samples: list[Tensor] = []
        self._read_samples = 0
        self._plays_until = -math.inf

    def add_text(self, text: str) -> None:
        self.first_times.setdefault("first_token", time.perf_counter())
        if text:
            self._events.put(TextDelta(text))

    def add_samples(self, samples: Tensor) -> None:
        now = time.perf_counter()
        self.first_times.setdefault("first_audio", now)
        self._samples.append(samples)
        self._plays_until = max(self._plays_until, now) + len(samples) / SAMPLE_RATE
        self._events.put(AudioChunk(samples.numpy().copy(), SAMPLE_RATE))

    def end(self, last: Event | OmniError | None) -> None:
        self._events.put(last)

    def take(self) -> Event | OmniError | None:
        event = self._events.get()
        if isinstance(event, AudioChunk):
            self._read_samples += len(event.audio)
        return event

    def audio(self) -> Samples:
        return torch.cat([torch.empty(0), *self._samples]).numpy()

    def has_room(self, samples_made: int) -> bool:
        return samples_made - self._read_samples < MAX_UNREAD_SECONDS * SAMPLE_RATE

    def seconds_ahead(self) -> float:
        """How long a listener can go on with what has been sent."""
        return max(0.0, self._plays_until - time.perf_counter())
