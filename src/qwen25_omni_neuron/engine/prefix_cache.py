"""The KV slots. A request has the same one in the Thinker and in the Talker, and leaves its rows behind."""

import torch
from torch import Tensor


class Slot:
    """What one slot of the device's KV caches holds. Its rows are never copied to cut or extend them."""

    def __init__(self, index: int, capacity: int) -> None:
        self.index = index
        self.rows = 0  # how many rows of the Thinker's cache are filled
        self.state_rows = 0  # how many of these have their state here. A text reply leaves none.
        self.talker_rows = 0  # how many of those the Talker's cache holds too
        self.prompt_length = 0  # of the request that was here last
        self.freed_at = 0  # how many requests had taken a slot by then
        self.owner: str | None = None  # of the request that was here last
        self._row_ids = torch.empty(4, capacity, dtype=torch.int64)
        self._states = torch.empty(0)

    @property
    def row_ids(self) -> Tensor:
        """For each row of the Thinker's cache: the token or piece of media, and its three positions."""
        return self._row_ids[:, : self.rows]

    @property
    def states(self) -> Tensor:
        """The rows as the Talker hears them. It is a view, which the slot's next request may change."""
        return self._states[: self.state_rows]

    def is_of(self, owner: str | None) -> bool:
        """Whether its last request named this owner."""
        return owner is not None and owner == self.owner

    def common_rows(self, row_ids: Tensor) -> int:
        """How many rows it shares with the start of a prompt."""
        length = min(self.rows, row_ids.shape[1])
        return int((self.row_ids[:, :length] == row_ids[:, :length]).all(0).cumprod(0).sum())

    def keep(self, rows: int) -> None:
        """Forgets all but the first rows."""
        self.rows = rows
        self.state_rows, self.talker_rows = min(self.state_rows, rows), min(self.talker_rows, rows)

    def extend(self, row_ids: Tensor, states: Tensor | None) -> None:
        """Records rows that the Thinker has computed, with their states if the reply is spoken."""
        start, self.rows = self.rows, self.rows + row_ids.shape[1]
        self._row_ids[:, start : self.rows] = row_ids
        if states is not None:
            assert start == self.state_rows
            if not len(self._states):  # a page costs memory only once a row reaches it
                self._states = states.new_empty(self._row_ids.shape[1], states.shape[1])
            self._states[start : self.rows], self.state_rows = states, self.rows


class PrefixCache:
    """Lends out slots, so that a prompt resumes from the rows that an earlier one left."""

    def __init__(self, slots: int, capacity: int, chunk: int) -> None:
        """`capacity` is the most rows in a slot, and `chunk` the length of the largest prefill call."""
        self.free = [Slot(index, capacity) for index in range(slots)]  # the least recently used comes first
        self._slots, self._chunk, self._taken = slots, chunk, 0

    def take(self, row_ids: Tensor, owner: str | None = None, *, speaks: bool = False) -> Slot:
        """Returns the best free slot for a prompt, cut down to the rows that the prompt reuses.

        Prompts with one `owner` are one conversation, even where one does not extend the last. A prompt
        whose reply `speaks` reuses only rows that have their states.
        """
        slot = max(self.free, key=lambda slot: self._merit(slot, row_ids, owner, speaks))
        self.free.remove(slot)
        slot.keep(self._reusable(slot, row_ids, owner, speaks))
        slot.prompt_length, slot.owner = row_ids.shape[1], owner
        self._taken += 1
        return slot

    def give_back(self, slot: Slot) -> None:
        """Frees a slot. Its rows stay until another prompt needs the room."""
        slot.freed_at = self._taken
        self.free.append(slot)

    def _merit(
        self, slot: Slot, row_ids: Tensor, owner: str | None, speaks: bool
    ) -> tuple[bool, bool, bool, int]:
        """Its own conversation's slot; else an empty one; else the best trade of rows reused for rows lost.

        Slots in recent use are spared, or conversations that take turns would keep evicting each other.
        """
        common = slot.common_rows(row_ids)
        is_own = slot.is_of(owner) or 0 < slot.prompt_length <= common
        is_idle = self._taken - slot.freed_at >= self._slots - 1
        gain = self._reusable(slot, row_ids, owner, speaks) - (slot.rows - common)
        return is_own, not slot.rows and not is_own, is_idle and not is_own, gain

    def _reusable(self, slot: Slot, row_ids: Tensor, owner: str | None, speaks: bool) -> int:
        common = min(slot.common_rows(row_ids), row_ids.shape[1] - 1)  # the last row must run, for its logits
        # Unless it is a follow-up, only whole chunks. Those round exactly as they would from scratch, so a
        # repeated request gets the same reply in bfloat16 too.
        is_follow_up = slot.is_of(owner) or common >= slot.prompt_length
        usable = min(common, slot.state_rows) if speaks else common
        return usable if is_follow_up else usable // self._chunk * self._chunk
