"""What the replicas share: spoken turns, who holds each conversation, and each one's latest metrics."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import RayError

from qwen25_omni_neuron.serving.replicas.ports import confine_grpc_port
from qwen25_omni_neuron.serving.replicas.routing import Holders
from qwen25_omni_neuron.serving.turns import SpokenTurns

REPORT_SECONDS = 2
SILENT_SECONDS = 5 * REPORT_SECONDS  # after this a replica counts as gone
ANSWER_SECONDS = 10


class SharedState(SpokenTurns):
    """The one Ray Serve deployment that keeps all that the replicas share."""

    def __init__(self) -> None:
        super().__init__()
        confine_grpc_port()
        self._reports: dict[str, tuple[float, str]] = {}
        self._holders = Holders()

    async def note_holder(self, digest: str, replica: str) -> None:
        """Does `Holders.note`."""
        self._holders.note(digest, replica)

    async def find_holder(self, earlier: list[str]) -> str | None:
        """Does `Holders.find`."""
        return self._holders.find(earlier)

    async def report(self, replica: str, metrics: str) -> None:
        """Stores a replica's metrics, in Prometheus's text format."""
        self._reports[replica] = (time.monotonic(), metrics)

    async def reports(self) -> dict[str, str]:
        """Returns the metrics of each replica that has reported lately."""
        recent = time.monotonic() - SILENT_SECONDS
        self._reports = {replica: report for replica, report in self._reports.items() if report[0] > recent}
        return {replica: metrics for replica, (_, metrics) in self._reports.items()}


class RemoteTurns(SpokenTurns):
    """The turns in `SharedState`. If that is gone, replies still end, and follow-ups must send the text."""

    def __init__(self, shared: Any) -> None:
        self._shared = shared

    async def put(self, audio_id: str, transcript: str) -> None:
        await ask(self._shared.put.remote(audio_id, transcript))

    async def get(self, audio_id: str) -> str | None:
        return await ask(self._shared.get.remote(audio_id))


async def ask(call: Any, seconds: float = ANSWER_SECONDS) -> Any:
    """Awaits a call to `SharedState`. Returns None if that is gone."""
    with suppress(TimeoutError, RayError):
        async with asyncio.timeout(seconds):
            return await call
    return None


class MergedMetrics:
    """A Prometheus collector with every replica's samples, under a `replica` label."""

    def __init__(self, reports: dict[str, str]) -> None:
        self._reports = reports

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for replica, text in self._reports.items():
            for family in text_string_to_metric_families(text):
                whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    whole.add_sample(sample.name, {**sample.labels, "replica": replica}, sample.value)
        return iter(merged.values())
