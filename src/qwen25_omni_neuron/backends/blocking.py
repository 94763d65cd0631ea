"""Runs a device's blocking calls on a separate thread, so that they do not block the engine."""

from collections.abc import Callable
from concurrent.futures import Future

from qwen25_omni_neuron.backends.protocol import Graph, GraphCall, GraphSpec, Outputs
from qwen25_omni_neuron.background import WorkQueue


class DeviceThread:
    """Runs one back end's calls in order. The thread starts with the first graph, and ends with the last."""

    def __init__(self) -> None:
        self._calls: WorkQueue | None = None

    def graph(self, spec: GraphSpec, run: Callable[[GraphCall], Outputs]) -> Graph:
        """Returns the graph that queues each call for `run`."""
        calls = self._calls = self._calls or WorkQueue("qwen25-omni-device")

        def submit(call: GraphCall) -> Future[Outputs]:
            spec.check_call(call)
            return calls.submit(run, call)

        return submit

    def close(self) -> None:
        """Waits for the queued calls."""
        calls, self._calls = self._calls, None
        if calls:
            calls.drain()
