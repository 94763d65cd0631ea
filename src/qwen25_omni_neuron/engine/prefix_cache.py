"""The KV slots. A request has the same one in the Thinker and in the Talker, and leaves its rows behind."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(eq=False)
class Slot:
    """What one slot of the device's KV caches holds."""

    index: int
    # For each row of the Thinker's cache: the token or piece of media, and its three positions.
    row_ids: Tensor = field(default_factory=lambda: torch.empty(4, 0, dtype=torch.int64))
    states: list[Tensor] = field(default_factory=list)  # the same rows as the Talker hears them, in pieces
    prompt_length: int = 0  # of the request that was here last
    talker_rows: int = 0  # how many of these rows the Talker's cache holds too
    freed_at: int = 0  # how many requests had taken a slot by then
    owner: str | None = None  # of the request that was here last

    @property
    def rows(self) -> int:
        """How many rows of the Thinker's cache are filled."""
        return self.row_ids.shape[1]

    def is_of(self, owner: str | None) -> bool:
        """Whether its last request named this owner."""
        return owner is not None and owner == self.owner

    def common_rows(self, row_ids: Tensor) -> int:
        """How many rows it shares with the start of a prompt."""
        length = min(self.rows, row_ids.shape[1])
        return int((self.row_ids[:, :length] == row_ids[:, :length]).all(0).cumprod(0).sum())

    def keep(self, rows: int) -> None:
        """Forgets all but the first rows."""
        self.row_ids = self.row_ids[:, :rows]
        self.states = [torch.cat(self.states)[:rows]] if rows else []
        self.talker_rows = min(self.talker_rows, rows)

    def extend(self, row_ids: Tensor, states: Tensor) -> None:
        """Records rows that the Thinker has computed."""
        self.row_ids = torch.cat([self.row_ids, row_ids], dim=1)
        self.states.append(states)


class PrefixCache:
    """Lends out slots, so that a prompt resumes from the rows that an earlier one left."""

    def __init__(self, slots: int, chunk: int) -> None:
        """`chunk` is the length of the largest prefill call."""
        self.free = [Slot(index) for index in range(slots)]  # the least recently used comes first
        self._slots, self._chunk, self._taken = slots, chunk, 0

    def take(self, row_ids: Tensor, owner: str | None = None) -> Slot:
        """Returns the best free slot for a prompt, cut down to the rows that the prompt reuses.

        Prompts with one `owner` are one conversation, even where one does not extend the last.
        """
        slot = max(self.free, key=lambda slot: self._merit(slot, row_ids, owner))
        self.free.remove(slot)
        slot.keep(self._reusable(slot, row_ids, owner))
        slot.prompt_length, slot.owner = row_ids.shape[1], owner
        self._taken += 1
        return slot

    def give_back(self, slot: Slot) -> None:
        """Frees a slot. Its rows stay until another prompt needs the room."""
        slot.freed_at = self._taken
        self.free.append(slot)

    def _merit(self, slot: Slot, row_ids: Tensor, owner: str | None) -> tuple[bool, bool, bool, int]:
        """Its own conversation's slot; else an empty one; else the best trade of rows reused for rows lost.

        Slots in recent use are spared, or conversations that take turns would keep evicting each other.
        """
        common = slot.common_rows(row_ids)
        is_own = slot.is_of(owner) or 0 < slot.prompt_length <= common
        is_idle = self._taken - slot.freed_at >= self._slots - 1
        gain = self._reusable(slot, row_ids, owner) - (slot.rows - common)
        return is_own, not slot.rows and not is_own, is_idle and not is_own, gain

    def _reusable(self, slot: Slot, row_ids: Tensor, owner: str | None) -> int:
        common = min(slot.common_rows(row_ids), row_ids.shape[1] - 1)  # the last row must run, for its logits
        # Unless it is a follow-up, only whole chunks. Those round exactly as they would from scratch, so a
        # repeated request gets the same reply in bfloat16 too.
        is_follow_up = slot.is_of(owner) or common >= slot.prompt_length
        return common if is_follow_up else common // self._chunk * self._chunk
