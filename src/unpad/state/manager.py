"""Allocates pages and slots to sequences, and evicts cached prefixes to make room."""

import math
from collections import Counter, deque
from collections.abc import Callable

from unpad.ragged import PAGE_TOKENS
from unpad.state.disk import DiskCache, Restore
from unpad.state.prefix_cache import PrefixCache, PrefixKey
from unpad.state.store import SequenceState, StateStore

# Fewer are cheaper to compute than their page is to read.
MIN_RESTORED_TOKENS = 8


class KVCacheManager:
    def __init__(self, store: StateStore, prefix_cache_bytes: int) -> None:
        """`prefix_cache_bytes` is 0 to turn prefix caching off."""
        self.store = store
        self.prefixes = PrefixCache(store, prefix_cache_bytes)
        self.caches_prefixes = prefix_cache_bytes > 0
        self.disk: DiskCache | None = None

    def allocate(self, state: SequenceState, rows: int, *, keep_slot: bool = False) -> bool:
        """Reserves room for a step of `rows` tokens. False if eviction cannot free enough.

        A second call before the step extends the reservation. With `keep_slot`, the step writes
        its recurrent state to a new slot, so that the step can be undone.
        """
        store = self.store

        def eviction_helps() -> bool:
            pool = store.shortfall(state, rows, keep_slot=keep_slot)
            return bool(pool and (pool.obtainable > pool.free or store.must_copy_for_cache(state)))

        if store.shortfall(state, rows, keep_slot=keep_slot):
            self._evict_while(eviction_helps)
            if store.shortfall(state, rows, keep_slot=keep_slot):
                return False
        store.reserve(state, rows, keep_slot=keep_slot)
        return True

    def lookup(self, key: PrefixKey) -> SequenceState:
        """A new state that holds the longest cached prefix of the key, which may be empty."""
        return self.prefixes.restore(self.prefixes.match(key))

    def start_restore(
        self, key: PrefixKey, state: SequenceState, usable: Callable[[int], int] = int
    ) -> tuple[Restore | None, int]:
        """Reserves room for a longer prefix of the key than `state` holds, if the disk has one.
        `state` is then released, even if there turns out to be no room. Also returns how many
        tokens the key shares with the closest sequence on disk.

        `usable` rounds a length down to one at which the sequence may resume.
        """
        store, least = self.store, state.length + MIN_RESTORED_TOKENS
        if not self.disk or key.length < least:
            return None, 0
        search = self.disk.search(key, state.length // PAGE_TOKENS)
        length, entries = search.longest(least, usable)
        if not length:
            return None, search.shared
        restored = store.fork_whole_pages(state)
        store.release(state)
        wanted = Counter(store.pools[it.pool] for it in entries)
        if any(pool.obtainable < count for pool, count in wanted.items()):
            store.release(restored)
            return None, search.shared
        self._evict_while(lambda: any(pool.free < count for pool, count in wanted.items()))
        store.fill_out(restored, length, ((it.pool, it.page) for it in entries))
        return Restore(restored, entries, deque(entries)), search.shared

    def lookup_or_read(self, key: PrefixKey) -> SequenceState:
        """As `lookup`, but also reads from the disk, all at once."""
        restore, _ = self.start_restore(key, state := self.lookup(key))
        if restore and self.disk:
            self.disk.read(restore, math.inf)
            if not restore.damaged:
                return restore.state
            state = restore.state
        elif state.length:
            return state
        self.store.release(state)
        return self.lookup(key)

    def cache_prefix(self, key: PrefixKey, state: SequenceState) -> None:
        """Keeps a snapshot of the state. `key` must start with the state's tokens."""
        if self.caches_prefixes and state.length:
            self.prefixes.insert(key := key.prefix(state.length), state)
            if self.disk and state.length >= MIN_RESTORED_TOKENS:
                self.disk.save(key, state)
            self._evict_while(self.prefixes.is_over_limit)

    def touch(self, key: PrefixKey) -> None:
        """Marks the key's snapshot as recently used, if memory has one. Pages that rewind need no
        mark on disk, where every longer snapshot marks them."""
        if (state := self.prefixes.touch(key)) and self.disk and not self.store.rewinds:
            self.disk.save(key, state)

    def close(self) -> None:
        """Finishes writing to the disk."""
        disk, self.disk = self.disk, None
        if disk:
            disk.close()

    def _evict_while(self, needed: Callable[[], bool]) -> None:
        """A snapshot that is on its way to the disk gets there first."""
        if disk := self.disk:
            disk.release_written()
        while needed() and (
            (disk and disk.finish_oldest(self.prefixes.oldest)) or self.prefixes.evict()
        ):
            pass
