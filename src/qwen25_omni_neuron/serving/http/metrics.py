"""What `/metrics` shows."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from qwen25_omni_neuron.engine.outputs import Reply

SECONDS = (0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1, 2, 5, 10, 30, 120)
FACTORS = (0.1, 0.15, 0.25, 0.5, 0.75, 1, 1.5, 2, 5, 20)


class Metrics:
    """One server's Prometheus metrics, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.waiting = Gauge(
            "qwen25_omni_queue_length", "Requests that wait for a turn", registry=self.registry
        )
        self.running = Gauge("qwen25_omni_running_requests", "Requests in the engine", registry=self.registry)
        self.sessions = Gauge("qwen25_omni_sessions", "Open realtime sessions", registry=self.registry)
        self._tokens = Counter(
            "qwen25_omni_tokens", "Tokens of finished replies", ["kind"], registry=self.registry
        )
        self._first_token = self._histogram("first_token_seconds", "From arrival to the first token", SECONDS)
        self._first_audio = self._histogram("first_audio_seconds", "From arrival to the first audio", SECONDS)
        self._factor = self._histogram("real_time_factor", "Seconds taken for each second of speech", FACTORS)

    def observe(self, reply: Reply) -> None:
        """Records a finished reply's tokens and timings."""
        self._tokens.labels("prompt").inc(reply.usage.prompt_tokens)
        self._tokens.labels("text").inc(len(reply.token_ids))
        self._tokens.labels("speech").inc(len(reply.codes))
        self._first_token.observe(reply.timings["first_token"])
        if reply.audio is not None and len(reply.audio):
            self._first_audio.observe(reply.timings["first_audio"])
            self._factor.observe(reply.timings["total"] * reply.sample_rate / len(reply.audio))

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"qwen25_omni_{name}", meaning, buckets=buckets, registry=self.registry)
