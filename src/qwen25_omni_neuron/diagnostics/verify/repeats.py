"""Repeats each graph among calls of the others. A race between graphs shows as a result that changes."""

import random
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import torch

from qwen25_omni_neuron.backends.protocol import CALLS_IN_FLIGHT, Graph, GraphCall, Outputs
from qwen25_omni_neuron.diagnostics.verify.measures import errors

# On the host a call can take many seconds, and the ranks have no queue in which to overtake each other.
HOST_ROUNDS, DEVICE_ROUNDS = 1, 10


@dataclass(frozen=True, eq=False)
class Repeat:
    """A graph call to repeat. No other `Repeat` writes any state that it reads."""

    component: str
    graph: Graph
    call: GraphCall


def changes(repeats: Sequence[Repeat], rounds: int) -> Iterator[tuple[Repeat, float]]:
    """Makes each call alone, and then in random orders, queued as the engine queues them.

    Yields how far each repeated result is from the lone one.
    """
    alone = {each: each.call.trimmed(each.graph(each.call).result()) for each in repeats}
    draws = random.Random(0)
    waiting = deque(each for _ in range(rounds) for each in draws.sample(repeats, len(repeats)))
    running = deque[tuple[Repeat, Future[Outputs]]]()
    while waiting or running:
        while waiting and len(running) < CALLS_IN_FLIGHT:
            each = waiting.popleft()
            running.append((each, each.graph(each.call)))
        each, outputs = running.popleft()
        yield each, _distance(each.call.trimmed(outputs.result()), alone[each])


def _distance(outputs: Outputs, expected: Outputs) -> float:
    pairs = [(x, y) for x, y in zip(outputs, expected, strict=True) if not torch.equal(x, y)]
    rows = [errors("repeats", x.flatten(0, -2), y.flatten(0, -2))["worst row"] for x, y in pairs]
    return float(torch.tensor([0.0, *rows]).max())  # torch's max keeps a NaN, and Python's may not
