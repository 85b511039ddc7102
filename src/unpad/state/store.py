"""A sequence's pages and slot, and the operations on them: reserve, commit, fork and release.

Pages hold the KV cache and slots hold recurrent state. A snapshot is a fork that is kept. Beams,
samples, the prefix cache and preemption use only these operations, so they suit every architecture.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from unpad.ragged import (
    NOWHERE,
    PAGE_TOKENS,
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
    next_slot: int = NOWHERE  # the slot that the reserved step writes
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
        """Whether every state can be rewound to any shorter length."""
        return not self.slots and not any(self.windows)

    @property
    def live_bytes(self) -> int:
        return sum(len(pool.live) * pool.unit_bytes for pool in self.pools)

    @property
    def cached_bytes(self) -> int:
        return sum(len(pool.cached) * pool.unit_bytes for pool in self.pools)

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
        """Shares the state's pages and slot, which are copied on write."""
        length = state.length if length is None else length
        tables = [table[: pages_for(length)] for table in state.tables]
        for pool, table in zip(self.pages, tables, strict=True):
            pool.hold(table, cached=cached)
        if self.slots:
            self.slots.hold((state.slot,), cached=cached)
        return SequenceState(length, tables, state.slot, cached=cached)

    def fork_whole_pages(self, state: SequenceState, *, cached: bool = False) -> SequenceState:
        """Shares only what any continuation keeps: the full pages of groups with no window."""
        count = state.length // PAGE_TOKENS
        tables = [
            array("i", [NOWHERE]) * count if window else table[:count]
            for table, window in zip(state.tables, self.windows, strict=True)
        ]
        return self.fork(SequenceState(count * PAGE_TOKENS, tables), cached=cached)

    def fill_out(self, state: SequenceState, length: int, units: Iterable[tuple[int, int]]) -> None:
        """Extends a fork of whole pages with a new unit for each (pool, place in its table), which
        the caller will write."""
        for table in state.tables:
            table.extend([NOWHERE] * (pages_for(length) - len(table)))
        for pool, index in units:
            if pool < len(self.pages):
                state.tables[pool][index] = self.pages[pool].take()
            else:
                state.slot = self.pools[pool].take()
        state.length = length

    def take_copies(self) -> Iterator[tuple[int, int, int]]:
        """The group, source and target of each copy on write that no step has been told of."""
        for group, copies in enumerate(self._copies):
            while copies:
                yield group, copies.pop(0), copies.pop(0)

    def release(self, state: SequenceState) -> None:
        for pool, table in zip(self.pages, state.tables, strict=True):
            pool.release(reversed(table), cached=state.cached)
            del table[:]
        if self.slots:
            self.slots.release({state.slot, state.next_slot}, cached=state.cached)
        state.length, state.slot, state.next_slot = 0, NOWHERE, NOWHERE

    def shortfall(self, state: SequenceState, rows: int, *, keep_slot: bool = False) -> Pool | None:
        """A pool with too little free for `reserve` to succeed, if there is one."""
        for pool, table in zip(self.pages, state.tables, strict=True):
            wanted = max(pages_for(state.length + rows) - len(table), 0)
            if pool.free < wanted + self._must_copy(pool, table, state.length):
                return pool
        if self.slots and not self.slots.free and self._needs_new_slot(state, keep_slot):
            return self.slots
        return None

    def reserve(self, state: SequenceState, rows: int, *, keep_slot: bool = False) -> None:
        """Takes the pages and slot for a step, as KVCacheManager.allocate describes."""
        for pool, table, copies in zip(self.pages, state.tables, self._copies, strict=True):
            if self._must_copy(pool, table, state.length):
                index = state.length // PAGE_TOKENS
                shared, table[index] = table[index], pool.take()
                copies += shared, table[index]
                pool.release((shared,))
            for _ in range(pages_for(state.length + rows) - len(table)):
                table.append(pool.take())
        if self.slots:
            # Prefill keeps its source slot if one is free, so that an interrupt loses one chunk.
            prefill = rows > 1 and state.next_slot == NOWHERE and self.slots.free > 0
            if self._needs_new_slot(state, keep_slot or prefill):
                state.next_slot = self.slots.take()
            elif state.next_slot == NOWHERE:
                state.next_slot = state.slot

    def must_copy_for_cache(self, state: SequenceState) -> bool:
        """Whether the prefix cache shares a page or slot that the state's next step writes."""
        index = state.length // PAGE_TOKENS
        return bool(self.slots and state.slot in self.slots.cached) or any(
            index < len(table) and table[index] in pool.cached
            for pool, table in zip(self.pages, state.tables, strict=True)
        )

    def frees_last_page(self, snapshot: SequenceState) -> bool:
        """Whether rewinding a snapshot by a page is possible, and would free that page."""
        return self.rewinds and all(
            pool.cached[table[-1]] == 1 and table[-1] not in pool.live
            for pool, table in zip(self.pages, snapshot.tables, strict=True)
        )

    def trim(self, state: SequenceState, length: int) -> None:
        """Frees the pages past `length`. Stale rows on the last page are overwritten later."""
        state.length, kept = min(state.length, length), pages_for(length)
        for pool, table in zip(self.pages, state.tables, strict=True):
            if len(table) > kept:
                pool.release(reversed(table[kept:]), cached=state.cached)
                del table[kept:]

    def map(self, states: Sequence[SequenceState], replay_rows: Sequence[int] = ()) -> StateMap:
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
        return StateMap(tuple(tables), sources, targets, indices(replay_rows))

    def commit(self, state: SequenceState, rows: int) -> None:
        """After a step: frees the old slot, and the pages that have left their window."""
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
        """After an interrupted step: restores the state, or empties it if it was overwritten."""
        if self.slots:
            if state.next_slot == state.slot:
                return self.release(state)
            self.slots.release((state.next_slot,))
            state.next_slot = NOWHERE
        self.trim(state, state.length)

    def _needs_new_slot(self, state: SequenceState, keep_slot: bool) -> bool:
        assert self.slots
        if state.next_slot not in (NOWHERE, state.slot):  # already reserved
            return False
        return keep_slot or state.slot == NOWHERE or self.slots.is_shared(state.slot)

    @staticmethod
    def _must_copy(pool: Pool, table: "array[int]", length: int) -> bool:
        page = table[length // PAGE_TOKENS] if length % PAGE_TOKENS else NOWHERE
        return page != NOWHERE and pool.is_shared(page)
