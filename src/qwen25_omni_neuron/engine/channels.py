"""How the stages of a request hand results on, and wait for each other."""

from typing import Generic, TypeVar

from qwen25_omni_neuron.components.calls import Until, Work

Item = TypeVar("Item")


class Channel(Generic[Item]):
    """The output of one stage, which appends to `items` and sets `closed` after the last."""

    def __init__(self) -> None:
        self.items: list[Item] = []
        self.closed = False

    def wait_for(self, count: float) -> Work[bool]:
        """Pauses until there are `count` items. Returns False if the channel closes with fewer."""
        yield Until(lambda: len(self.items) >= count or self.closed)
        return len(self.items) >= count

    def get(self, index: int) -> Work[Item | None]:
        """Returns item `index` once it is there, or None if it never comes."""
        return self.items[index] if (yield from self.wait_for(index + 1)) else None
