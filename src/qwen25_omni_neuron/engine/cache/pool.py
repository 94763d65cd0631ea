"""Who holds which blocks of one decoder's KV cache, and which rows are in them. It has no tensor.

A full block is named by a hash of its rows and of all before them, and any number of requests may read it.
The block in which a prompt ended is also listed by that prompt's rows, so that a follow-up can take it over
and write on. Every other block belongs to one request.
"""

import hashlib
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from qwen25_omni_neuron.engine.cache.scope import Scope

ID_BYTES = 32  # the size of a row's id: its token or piece of media, and its three positions

_Opening = tuple[bytes, bytes, bytes]  # the name of the block before, the owner, and a block's first ids


@dataclass(frozen=True)
class Claim:
    """What a request asks of a pool."""

    prompt: bytes  # the id of each row
    most_rows: int  # the most rows that the request can come to hold
    scope: Scope | None = None  # with none, it reuses nothing and leaves nothing
    reusable: int = 0  # how many of the prompt's rows it may take from the cache
    system_rows: int = 0  # how many of them are the system prompt and the tools
    needs_states: bool = False  # it reuses only rows that have the Talker's input, and leaves such rows

    @cached_property
    def digest(self) -> bytes:
        """A hash of the prompt and the scope's owner."""
        return hashlib.sha256((self.scope.owner if self.scope else b"") + self.prompt).digest()


@dataclass(eq=False)
class Block:
    """What one block of the device's cache holds."""

    number: int
    holders: int = 0
    ids: bytes = b""  # of the confirmed rows, which are known to hold no NaN
    state_rows: int = 0  # how many of those have their state
    name: bytes | None = None
    opening: _Opening | None = None


@dataclass(eq=False)
class Table:
    """One request's blocks, in order."""

    claim: Claim
    cached: int = 0  # the rows that it found in the cache
    blocks: list[Block] = field(default_factory=list)
    names: list[bytes] = field(default_factory=list)  # the salt, and then the name of each full block
    reserved: int = 0  # how many more blocks it may ask for
    confirmed: int = 0  # rows, the cached ones included


class PoolUsage(NamedTuple):
    """A pool's blocks, by what they are doing."""

    in_use: int  # by a running request
    cached: int
    empty: int


class Pool:
    """Lends out blocks. The cost of its methods does not grow with the pool's size."""

    def __init__(self, blocks: int, block_rows: int) -> None:
        """The blocks are numbered from 1."""
        self._size, self._rows = blocks, block_rows
        self._made = self._reserved = 0
        self._empty: list[Block] = []  # these go before new ones, so that `cpu` touches little memory
        self._idle = OrderedDict[Block, None]()  # listed and not held. The least recently used is first.
        self._named: dict[bytes, Block] = {}
        self._open: dict[_Opening, Block] = {}

    @property
    def usage(self) -> PoolUsage:
        """How the blocks are used now."""
        cached, empty = len(self._idle), len(self._empty) + self._size - self._made
        return PoolUsage(self._size - cached - empty, cached, empty)

    def has_room(self, claim: Claim) -> bool:
        """Whether it can promise every block that the request may come to need."""
        table, usage = self._match(claim), self.usage
        needed = table.reserved + sum(not block.holders for block in table.blocks)
        return needed <= usage.empty + usage.cached - self._reserved

    def take(self, claim: Claim) -> Table:
        """Returns a table with the cached rows of a claim that it has room for, and reserves the rest."""
        table = self._match(claim)
        for block in table.blocks:
            block.holders += 1
            self._idle.pop(block, None)
            self._close(block)
        if kept := table.cached % self._rows:
            self._unname(last := table.blocks[-1])
            last.ids, last.state_rows = last.ids[: kept * ID_BYTES], min(last.state_rows, kept)
        self._reserved += table.reserved
        return table

    def cover(self, table: Table, rows: int) -> tuple[int, ...]:
        """Gives a table the blocks for its first `rows`, and returns the numbers of all that it has."""
        while len(table.blocks) * self._rows < rows:
            assert table.reserved, f"{rows} rows are more than the {table.claim.most_rows} that were claimed"
            table.reserved, self._reserved = table.reserved - 1, self._reserved - 1
            table.blocks.append(Block(self._free_number(), holders=1))
        return tuple(block.number for block in table.blocks)

    def confirm(self, table: Table, ids: bytes) -> None:
        """Records the table's next rows, which must be written and finite. Other requests may reuse them."""
        claim, start = table.claim, 0
        while claim.scope and start < len(ids):
            index, filled = divmod(table.confirmed, self._rows)
            block, part = table.blocks[index], ids[start : start + (self._rows - filled) * ID_BYTES]
            block.ids, start = block.ids + part, start + len(part)
            table.confirmed += len(part) // ID_BYTES
            if claim.needs_states:
                block.state_rows = len(block.ids) // ID_BYTES
            if table.confirmed % self._rows == 0:
                table.names.append(self._name(claim, index, table.names[-1], block.ids))
                self._publish(block, table.names[-1])

    def give_back(self, table: Table) -> None:
        """Ends a request's hold. Its rows stay until the room is needed, and its last ones go first."""
        self._reserved -= table.reserved
        for index, block in reversed(list(enumerate(table.blocks))):
            block.holders -= 1
            if not block.holders:
                self._leave_open(table, index)
                self._idle[block] = None
                self._drop_if_unlisted(block)
        table.blocks, table.reserved = [], 0

    def _match(self, claim: Claim) -> Table:
        """The table that a claim would get now. It changes nothing."""
        table, size = Table(claim), self._rows * ID_BYTES
        if claim.scope:
            table.names.append(claim.scope.salt)
            for index in range(claim.reusable // self._rows):
                name = self._name(
                    claim, index, table.names[-1], claim.prompt[index * size : (index + 1) * size]
                )
                block = self._named.get(name)
                if block is None or (claim.needs_states and block.state_rows < self._rows):
                    break
                table.blocks.append(block)
                table.names.append(name)
                table.cached += self._rows
            self._match_open_block(table, claim.scope)
        table.reserved, table.confirmed = -(-claim.most_rows // self._rows) - len(table.blocks), table.cached
        return table

    def _match_open_block(self, table: Table, scope: Scope) -> None:
        claim, start = table.claim, table.cached * ID_BYTES
        ids = claim.prompt[start : start + (self._rows - 1) * ID_BYTES]
        ends = range(len(ids), 0, -ID_BYTES)
        openings = ((table.names[-1], scope.owner, ids[:end]) for end in ends)
        if block := next(filter(None, map(self._open.get, openings)), None):
            common = next(end for end in ends if block.ids.startswith(ids[:end])) // ID_BYTES
            usable = min(common, block.state_rows) if claim.needs_states else common
            if kept := min(usable, claim.reusable - table.cached):
                table.blocks.append(block)
                table.cached += kept

    def _name(self, claim: Claim, index: int, before: bytes, ids: bytes) -> bytes:
        assert claim.scope
        owner = b"" if self._is_system(claim, index) else claim.scope.owner
        return hashlib.sha256(before + owner + ids).digest()

    def _is_system(self, claim: Claim, index: int) -> bool:
        return (index + 1) * self._rows <= claim.system_rows

    def _publish(self, block: Block, name: bytes) -> None:
        """Lists a full block by its name. It replaces an older block of that name, unless states are lost."""
        if older := self._named.get(name):
            if older.state_rows > block.state_rows:
                return
            self._unname(older)
            self._drop_if_unlisted(older)
        self._named[name], block.name = block, name

    def _leave_open(self, table: Table, index: int) -> None:
        """Lets a later prompt take the block over, if it repeats all the rows that this prompt has there."""
        claim, block = table.claim, table.blocks[index]
        if not (claim.scope and block.ids) or self._is_system(claim, index):
            return
        needed = 1 if claim.scope.is_one_conversation else len(claim.prompt) // ID_BYTES - index * self._rows
        if needed < self._rows:
            opening = table.names[index], claim.scope.owner, block.ids[: max(1, needed) * ID_BYTES]
            if older := self._open.get(opening):
                self._close(older)
                self._drop_if_unlisted(older)
            self._open[opening], block.opening = block, opening

    def _close(self, block: Block) -> None:
        if block.opening:
            del self._open[block.opening]
            block.opening = None

    def _unname(self, block: Block) -> None:
        if block.name:
            del self._named[block.name]
            block.name = None

    def _drop_if_unlisted(self, block: Block) -> None:
        if not (block.holders or block.name or block.opening):
            del self._idle[block]
            self._empty.append(block)

    def _free_number(self) -> int:
        if self._empty:
            return self._empty.pop().number
        if self._made < self._size:
            self._made += 1
            return self._made
        oldest, _ = self._idle.popitem(last=False)
        self._close(oldest)
        self._unname(oldest)
        return oldest.number
