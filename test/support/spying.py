"""Watches the graph calls of a loaded Omni."""

import gc
import threading
import time
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from qwen25_omni_neuron.backends.protocol import GraphSpec


@contextmanager
def graph_calls(omni, *components, before=None):
    """Yields a growing list of (component, bucket). `before(component, bucket, inputs)` precedes each."""
    calls = []

    def spy(component, graph):
        def submit(call):
            if before:
                before(component, call.bucket, call.inputs)
            calls.append((component, call.bucket))
            return graph(call)

        return submit

    with ExitStack() as stack:
        for component in components:
            runner = omni.engine.model.runner(component)
            stack.enter_context(patch.object(runner, "graph", spy(component, runner.graph)))
        yield calls


def calls_of_any_model(monkeypatch):
    """Returns a growing list of (component, bucket), of every model that has its graphs in this process."""
    calls, arguments = [], GraphSpec.arguments

    def recorded(spec, bucket, *rest):
        calls.append((spec.component, bucket))
        return arguments(spec, bucket, *rest)

    monkeypatch.setattr(GraphSpec, "arguments", recorded)
    return calls


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def live_instances(kind):
    gc.collect()
    # Not gc.get_objects(): holding a tuple that another thread is building raises SystemError there.
    return sum(type(each) is kind for each in gc.get_referrers(kind))


def is_idle(omni):
    health = omni.engine.health()
    return health.running == health.waiting == 0


def held_weights(folder, rank_weights, *arguments):
    """Weights whose reading pauses, in whichever process, from making `reached` until `released` is made."""
    for index, weight in enumerate(rank_weights(*arguments)):
        if index == 1:
            (folder / "reached").touch()
            wait_until((folder / "released").exists, 120)
        yield weight


@contextmanager
def held_engine(service):
    """No reply can end, so only the server can free a slot. Yields the calls, and the first one's event."""
    reached, released = threading.Event(), threading.Event()
    with graph_calls(service.omni, "thinker", before=lambda *_: (reached.set(), released.wait())) as calls:
        try:
            yield calls, reached
        finally:
            released.set()
            wait_until(lambda: is_idle(service.omni))
