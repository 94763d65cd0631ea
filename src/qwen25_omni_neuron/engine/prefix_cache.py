"""The KV slots. A request has the same one in the Thinker and in the Talker, and leaves its rows behind."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(eq=False)
class Slot:
    index: int
    # For each row of the Thinker's cache: the token or piece of media, and its three positions.
    keys: Tensor = field(default_factory=lambda: torch.empty(4, 0, dtype=torch.int64))
    states: list[Tensor] = field(default_factory=list)  # the same rows as the Talker hears them, in pieces
    prompt_length: int = 0  # of the request that was here last
    talker_rows: int = 0  # how many of these rows the Talker's cache holds too

    def reusable(self, keys: Tensor, chunk: int) -> int:
        """How many rows of the prompt `keys` need not be computed again."""
        length = min(self.keys.shape[1], keys.shape[1] - 1)  # the last row must run, for its logits
        common = int((self.keys[:, :length] == keys[:, :length]).all(0).cumprod(0).sum())
        if common >= self.prompt_length:
            return common
        # Not a follow-up. Whole chunks round exactly as they would from scratch, so a repeated request
        # gets the same reply in bfloat16 too.
        return common // chunk * chunk

    def keep(self, rows: int) -> None:
        self.keys = self.keys[:, :rows]
        self.states = [torch.cat(self.states)[:rows]] if rows else []
        self.talker_rows = min(self.talker_rows, rows)

    def extend(self, keys: Tensor, states: Tensor) -> None:
        self.keys = torch.cat([self.keys, keys], dim=1)
        self.states.append(states)


class Slots:
    def __init__(self, count: int) -> None:
        self._free = [Slot(index) for index in range(count)]  # the least recently used comes first

    def has_free(self) -> bool:
        return bool(self._free)

    def take(self, keys: Tensor, chunk: int) -> Slot:
        """The free slot that holds most of the prompt `keys`, cut down to that part."""
        slot = max(self._free, key=lambda slot: slot.reusable(keys, chunk))
        self._free.remove(slot)
        slot.keep(slot.reusable(keys, chunk))
        slot.prompt_length = keys.shape[1]
        return slot

    def give_back(self, slot: Slot) -> None:
        self._free.append(slot)
