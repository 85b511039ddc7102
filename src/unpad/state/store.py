"""A sequence's state, and the few things that can be done to it: grow, fork and release.

A checkpoint is a fork that is kept, and restoring it is a fork of that. Beams, samples, the prefix
cache and preemption use nothing else, so each works for every architecture.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unpad.ragged import (
    NOWHERE,
    PAGE_TOKENS,
    Indices,
    PageTable,
    StateMap,
    first_page_seen,
    indices,
    pages_for,
)
from unpad.state.pool import Pool

_NO_INDICES = indices(())


@dataclass(eq=False, slots=True)
class SequenceState:
    length: int  # tokens computed
    tables: "list[array[int]]"  # pages by position, for each cache group
    slot: int = NOWHERE
    next_slot: int = NOWHERE  # what the step under way writes
    cached: bool = False  # belongs to the prefix cache


class StateStore:
    def __init__(
        self, pages: Sequence[Pool], windows: Sequence[int | None], slots: Pool | None
    ) -> None:
        self.pages = tuple(pages)
        self.windows = tuple(windows)
        self.slots = slots
        self.pools = (*pages, slots) if slots else tuple(pages)
        self._copies: list[list[int]] = [[] for _ in pages]

    @property
    def rewinds(self) -> bool:
        """Whether every state can be cut back to any shorter length."""
        return not self.slots and not any(self.windows)

    def new(self) -> SequenceState:
        return SequenceState(0, [array("i") for _ in self.pages])

    def can_rewind(self, state: SequenceState, length: int) -> bool:
        if length == state.length:
            return True
        return not self.slots and all(
            table[first_page_seen(length, window)] != NOWHERE
            for table, window in zip(state.tables, self.windows, strict=True)
        )

    def fork(
        self, state: SequenceState, length: int | None = None, *, cached: bool = False
    ) -> SequenceState:
        """Shares everything. A page or slot is copied only when one of its holders writes it."""
        length = state.length if length is None else length
        tables = [table[: pages_for(length)] for table in state.tables]
        for pool, table in zip(self.pages, tables, strict=True):
            pool.hold(table, cached=cached)
        if self.slots:
            self.slots.hold((state.slot,), cached=cached)
        return SequenceState(length, tables, state.slot, cached=cached)

    def release(self, state: SequenceState) -> None:
        for pool, table in zip(self.pages, state.tables, strict=True):
            pool.release(reversed(table), cached=state.cached)
            del table[:]
        if self.slots:
            self.slots.release({state.slot, state.next_slot}, cached=state.cached)
        state.length, state.slot, state.next_slot = 0, NOWHERE, NOWHERE

    def shortfall(self, state: SequenceState, rows: int) -> Pool | None:
        """A pool that has too little free for the state to take `rows` more tokens, if any."""
        for pool, table in zip(self.pages, state.tables, strict=True):
            wanted = pages_for(state.length + rows) - len(table)
            if pool.free < wanted + self._must_copy(pool, table, state.length):
                return pool
        if self.slots and not self.slots.free and not self._owns_slot(state):
            return self.slots
        return None

    def reserve(self, state: SequenceState, rows: int, *, keep_slot: bool = False) -> None:
        """Readies a state for a step. There must be no shortfall; `keep_slot` needs a free slot."""
        for pool, table, copies in zip(self.pages, state.tables, self._copies, strict=True):
            if self._must_copy(pool, table, state.length):
                index = state.length // PAGE_TOKENS
                shared, table[index] = table[index], pool.take()
                copies += shared, table[index]
                pool.release((shared,))
            for _ in range(pages_for(state.length + rows) - len(table)):
                table.append(pool.take())
        if self.slots:
            # A chunk of a prompt keeps its source if it can, so that an interrupt loses little.
            in_place = self._owns_slot(state) and (rows == 1 or not self.slots.free)
            state.next_slot = state.slot if in_place and not keep_slot else self.slots.take()

    def lengthen(self, state: SequenceState, rows: int) -> Pool | None:
        """Makes a reservation one of `rows`, or returns a pool that is too short of pages."""
        wanted = pages_for(state.length + rows)
        for pool, table in zip(self.pages, state.tables, strict=True):
            if pool.free < wanted - len(table):
                return pool
        for pool, table in zip(self.pages, state.tables, strict=True):
            table.extend(pool.take() for _ in range(wanted - len(table)))
        return None

    def keep_slot(self, state: SequenceState) -> Pool | None:
        """Has the step leave the state's slot as it is, or returns the pool if that is empty."""
        if self.slots and state.next_slot == state.slot:
            if not self.slots.free:
                return self.slots
            state.next_slot = self.slots.take()
        return None

    def trim(self, state: SequenceState, length: int) -> None:
        """Frees the pages past `length`. Rows past it on its last page are simply written again."""
        kept = pages_for(length)
        for pool, table in zip(self.pages, state.tables, strict=True):
            if len(table) > kept:
                pool.release(reversed(table[kept:]))
                del table[kept:]

    def map(self, states: Sequence[SequenceState], replay_rows: Indices = _NO_INDICES) -> StateMap:
        """Describes the reserved states to a back end."""
        tables = []
        for group, copies in enumerate(self._copies):
            pages, offsets = array("i"), [0]
            for state in states:
                pages += state.tables[group]
                offsets.append(len(pages))
            copied = indices(copies) if copies else _NO_INDICES
            tables.append(PageTable(np.frombuffer(pages, np.int32), indices(offsets), copied))
            copies.clear()
        if not self.slots:
            return StateMap(tuple(tables), _NO_INDICES, _NO_INDICES, _NO_INDICES)
        sources = indices(state.slot for state in states)
        targets = indices(state.next_slot for state in states)
        return StateMap(tuple(tables), sources, targets, replay_rows)

    def commit(self, state: SequenceState, rows: int) -> None:
        """The step ran. Frees the old slot, and the pages that have left their window."""
        state.length += rows
        if self.slots:
            if state.slot != state.next_slot:
                self.slots.release((state.slot,))
            state.slot, state.next_slot = state.next_slot, NOWHERE
        for pool, table, window in zip(self.pages, state.tables, self.windows, strict=True):
            index = first_page_seen(state.length, window) - 1
            while index >= 0 and table[index] != NOWHERE:
                pool.release((table[index],))
                table[index] = NOWHERE
                index -= 1

    def abandon(self, state: SequenceState) -> None:
        """The step stopped midway. The state is as before it, or empty if that was overwritten."""
        if self.slots:
            if state.next_slot == state.slot:
                return self.release(state)
            self.slots.release((state.next_slot,))
            state.next_slot = NOWHERE

    def _owns_slot(self, state: SequenceState) -> bool:
        assert self.slots
        return state.slot != NOWHERE and not self.slots.is_shared(state.slot)

    @staticmethod
    def _must_copy(pool: Pool, table: "array[int]", length: int) -> bool:
        page = table[length // PAGE_TOKENS] if length % PAGE_TOKENS else NOWHERE
        return page != NOWHERE and pool.is_shared(page)
