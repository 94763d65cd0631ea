"""Who holds which slot of the device's store of left contexts.

A tile's left context is what the block before it gave to the look-back layers, at each evaluation of the
solver. The tile before leaves it in a slot on the device, and it never comes to the host.
"""

from qwen25_omni_neuron.checkpoint.config import DitConfig
from qwen25_omni_neuron.components.calls import Until, Work
from qwen25_omni_neuron.components.dit.solver import MOST_EVALUATIONS

SLOTS = 32  # the most speeches that the DiT works on at once. It is more than a trn2 can keep playing.
SPARE_ROW = SLOTS * MOST_EVALUATIONS  # where padding writes. Each slot has a row for each evaluation.


def store_shape(config: DitConfig) -> tuple[int, ...]:
    """The shape of the store: in each row, a block for each look-back layer and guidance half."""
    layers = max(1, len(config.look_backward_layers))
    return SPARE_ROW + 1, layers, 2, config.block_size, config.hidden_size


class ContextSlots:
    """The slots that no speech is using."""

    def __init__(self, count: int = SLOTS) -> None:
        self.empty = list(reversed(range(count)))
        self.paused: list[ContextLease] = []  # each still has its slot, and the oldest loses it first


class ContextLease:
    """One speech's claim on a slot."""

    def __init__(self, slots: ContextSlots) -> None:
        self._slots = slots
        self._slot: int | None = None

    @property
    def first_row(self) -> int:
        """The store's row for the solver's first evaluation."""
        assert self._slot is not None
        return self._slot * MOST_EVALUATIONS

    def hold(self) -> Work[bool]:
        """Takes a slot, and waits if all are in use. Returns True if it kept its slot and left context."""
        slots = self._slots
        if self in slots.paused:
            slots.paused.remove(self)
        if self._slot is not None:
            return True
        if not (slots.empty or slots.paused):
            yield Until(lambda: slots.empty or slots.paused)
        if not slots.empty:
            slots.paused[0].close()
        self._slot = slots.empty.pop()
        return False

    def pause(self) -> None:
        """Lets another speech take this slot when no slot is empty."""
        if self._slot is not None and self not in self._slots.paused:
            self._slots.paused.append(self)

    def close(self) -> None:
        """Gives the slot back."""
        if self in self._slots.paused:
            self._slots.paused.remove(self)
        if self._slot is not None:
            self._slots.empty.append(self._slot)
            self._slot = None
