"""What `/metrics` shows."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from qwen25_omni_neuron.engine.outputs import AudioChunk, Event, Reply, Scores
from qwen25_omni_neuron.serving.http.records import Record, tokens_of

SECONDS = (0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1, 2, 5, 10, 30, 120)
FACTORS = (0.1, 0.15, 0.25, 0.5, 0.75, 1, 1.5, 2, 5, 20)


class Metrics:
    """One server's Prometheus metrics, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.waiting = self._gauge("queue_length", "Requests that wait for a turn")
        self.running = self._gauge("running_requests", "Requests in the engine")
        self.sessions = self._gauge("sessions", "Open realtime sessions")
        self.requests = self._counter("requests", "Requests that have ended", "route", "status")
        self._dry = self._counter("dry_seconds", "Seconds in which a listener had run out of sound")
        self._tokens = self._counter("tokens", "Tokens of finished replies", "kind")
        self._cached = self._counter("cached_tokens", "Prompt tokens that were reused from the cache")
        self._reused = self._gauge(
            "cached_token_share", "The share of all prompt tokens so far that was reused"
        )
        self._prompt_tokens = self._cached_tokens = 0
        self._first_token = self._histogram("first_token_seconds", "Until a reply's first token", SECONDS)
        self._first_audio = self._histogram("first_audio_seconds", "Until a reply's first audio", SECONDS)
        self._factor = self._histogram("real_time_factor", "Seconds taken for each second of speech", FACTORS)

    def start_at_zero(self, routes: Iterable[str]) -> None:
        """Creates at 0 the series that alerts watch. Prometheus sees no rise in a series' first sample."""
        for route, status in product(routes, (429, 500, 503)):
            self.requests.labels(route, status)
        for kind in ("prompt", "text", "speech"):
            self._tokens.labels(kind)

    def note(self, event: Event | Scores, record: Record, speed: float | None, asked: float) -> None:
        """Counts an engine event in the metrics and in its request's record.

        `speed` is the client's playback speed, or None if it does not play the audio as it arrives.
        `asked` is the time at which the client asked for this event.
        """
        record.note(event)
        if isinstance(event, Reply | Scores):
            self.observe(event)
        elif isinstance(event, AudioChunk) and speed:
            seconds = len(event.audio) / event.sample_rate / speed
            self._dry.inc(record.play(seconds, asked, time.perf_counter()))

    def observe(self, reply: Reply | Scores) -> None:
        """Records a finished reply's tokens and timings."""
        for kind, count in tokens_of(reply).items():
            (self._cached if kind == "cached" else self._tokens.labels(kind)).inc(count)
        self._prompt_tokens += reply.usage.prompt_tokens
        self._cached_tokens += reply.usage.prompt_tokens_details.cached_tokens
        self._reused.set(self._cached_tokens / self._prompt_tokens)
        self._first_token.observe(reply.timings["first_token"])
        if isinstance(reply, Reply) and reply.audio is not None and len(reply.audio):
            self._first_audio.observe(reply.timings["first_audio"])
            self._factor.observe(reply.timings["total"] * reply.sample_rate / len(reply.audio))

    def watch_device(self, seconds: Callable[[], Mapping[str, float]]) -> None:
        """Shows the device's time by component, which `seconds` reads from the engine."""
        self.registry.register(_DeviceSeconds(seconds))

    def watch_cache(self, tokens: Callable[[], Mapping[str, Mapping[str, int]]]) -> None:
        """Shows each decoder's KV cache by state, which `tokens` reads from the engine."""
        self.registry.register(_CacheTokens(tokens))

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"qwen25_omni_{name}", meaning, registry=self.registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"qwen25_omni_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"qwen25_omni_{name}", meaning, buckets=buckets, registry=self.registry)


class _CacheTokens(Collector):
    def __init__(self, tokens: Callable[[], Mapping[str, Mapping[str, int]]]) -> None:
        self._tokens = tokens

    def collect(self) -> Iterator[Metric]:
        meaning = "Room in the KV cache that is in use, cached or empty"
        family = GaugeMetricFamily("qwen25_omni_kv_cache_tokens", meaning, labels=["component", "state"])
        for component, states in self._tokens().items():
            for state, tokens in states.items():
                family.add_metric([component, state], tokens)
        yield family


class _DeviceSeconds(Collector):
    def __init__(self, seconds: Callable[[], Mapping[str, float]]) -> None:
        self._seconds = seconds

    def collect(self) -> Iterator[Metric]:
        meaning = "Seconds that the device has spent in calls"
        family = CounterMetricFamily("qwen25_omni_device_seconds", meaning, labels=["component"])
        for component, seconds in self._seconds().items():
            family.add_metric([component], seconds)
        yield family
