"""Admits a request to the Thinker's and the Talker's pools together, and keeps the states between them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from cachetools import LRUCache
from torch import Tensor

from qwen25_omni_neuron.components.decoder.buckets import cache_size
from qwen25_omni_neuron.components.protocol import Settings
from qwen25_omni_neuron.engine.cache.pool import ID_BYTES, Claim, Pool, Table
from qwen25_omni_neuron.layers.kv_cache import BLOCK_ROWS

DECODERS = ("thinker", "talker")
REMEMBERED_PROMPTS = 4096


def ids_of(row_ids: Tensor) -> bytes:
    """Turns [4, rows] of int64, each row's token or piece of media and its positions, into a pool's ids."""
    return row_ids.numpy().T.tobytes()


class DecoderCache:
    """One decoder's pool, and what the host keeps beside its blocks."""

    def __init__(self, blocks: int, rounds: bool) -> None:
        """`rounds` says that the result depends on where a prompt is cut into calls, as in bfloat16."""
        self.pool, self.rounds = Pool(blocks, BLOCK_ROWS), rounds
        self.states: dict[int, Tensor] = {}  # by block: its rows' Thinker states, the Talker's input
        self.restarts = LRUCache[bytes, int](REMEMBERED_PROMPTS)  # by prompt: a prefill chunk's first row

    def limited(self, claim: Claim) -> Claim:
        """Limits reuse for a prompt seen before, so it repeats its last chunks and rounds as it did then."""
        restart = self.restarts.get(claim.digest)
        return claim if restart is None else replace(claim, reusable=min(restart, claim.reusable))


@dataclass(frozen=True)
class Lease:
    """One running request's rows in one decoder's cache."""

    cache: DecoderCache
    table: Table

    @property
    def cached(self) -> int:
        """How many rows of the prompt were there already."""
        return self.table.cached

    def blocks(self, rows: int) -> tuple[int, ...]:
        """The numbers of the blocks that hold the first `rows`."""
        return self.cache.pool.cover(self.table, rows)

    def note_chunk(self, start: int) -> None:
        """Notes that a prefill call begins at this row."""
        claim = self.table.claim
        if self.cache.rounds and claim.scope and start % BLOCK_ROWS == 0 and start <= claim.reusable:
            self.cache.restarts[claim.digest] = start

    def confirm(self, ids: bytes) -> None:
        """Lets others reuse the next rows. Call it only once the logits after them have proved finite.

        A NaN spoils every row of its call, the earlier ones too, and those may be a shared system prompt.
        """
        self.cache.pool.confirm(self.table, ids)

    def confirm_prompt(self, end: int) -> None:
        """Calls `confirm` for the prompt's rows up to `end`."""
        self.confirm(self.table.claim.prompt[self.table.confirmed * ID_BYTES : end * ID_BYTES])

    def write_states(self, start: int, states: Tensor) -> None:
        """Keeps the states of the rows from `start` on."""
        for number, rows in self._parts(start, start + len(states)):
            if number not in self.cache.states:
                self.cache.states[number] = states.new_empty(BLOCK_ROWS, states.shape[1])
            count = rows.stop - rows.start
            self.cache.states[number][rows], states = states[:count], states[count:]

    def states(self, start: int, end: int) -> Tensor:
        """A copy of these rows' states."""
        parts = [self.cache.states[number][rows] for number, rows in self._parts(start, end)]
        return torch.cat(parts) if parts else next(iter(self.cache.states.values()))[:0]

    def _parts(self, start: int, end: int) -> Iterator[tuple[int, slice]]:
        while start < end:
            index, first = divmod(start, BLOCK_ROWS)
            count = min(end - start, BLOCK_ROWS - first)
            yield self.table.blocks[index].number, slice(first, first + count)
            start += count


class Caches:
    """The caches of the decoders, by name."""

    def __init__(self, settings: Settings) -> None:
        self.decoders = {
            name: DecoderCache(cache_size(name, settings).blocks, settings.dtype_of(name) != torch.float32)
            for name in DECODERS
        }

    def lease(self, claims: Mapping[str, Claim]) -> dict[str, Lease] | None:
        """Grants all of a request's claims, or returns None if a pool lacks the room for now."""
        asked = {name: self.decoders[name].limited(claim) for name, claim in claims.items()}
        if not all(self.decoders[name].pool.has_room(claim) for name, claim in asked.items()):
            return None
        return {
            name: Lease(self.decoders[name], self.decoders[name].pool.take(claim))
            for name, claim in asked.items()
        }

    def give_back(self, leases: Mapping[str, Lease]) -> None:
        """Ends a request's leases."""
        for lease in leases.values():
            lease.cache.pool.give_back(lease.table)

    def close(self) -> None:
        """Frees the states."""
        for cache in self.decoders.values():
            cache.states.clear()
