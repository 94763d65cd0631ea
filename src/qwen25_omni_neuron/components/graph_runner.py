"""The runner of a component that has graphs."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from qwen25_omni_neuron.backends.protocol import Graph, GraphCall, Outputs
from qwen25_omni_neuron.components.calls import Runner


class GraphRunner(Runner):
    """The host side of a component. The engine packs one call while another is running."""

    graph: Graph

    @abstractmethod
    def pack(self, items: Sequence[Any]) -> GraphCall:
        """Chooses a bucket, pads the items to it, and says which rows of the outputs they need."""

    @abstractmethod
    def unpack(self, items: Sequence[Any], outputs: Outputs) -> list[Any]:
        """Cuts a result for each item from the outputs of their call."""

    def run(self, items: Sequence[Any]) -> list[Any]:
        return self.submit(items)[1]()

    def submit(self, items: Sequence[Any]) -> tuple[Future[Outputs], Callable[[], list[Any]]]:
        """Queues one call. Returns its future, and a function that waits for it and gives the results."""
        outputs = self.graph(call := self.pack(items))
        return outputs, lambda: self.unpack(items, call.trimmed(outputs.result()))
