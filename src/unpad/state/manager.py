"""Allocates pages and slots to sequences, and evicts cached prefixes to make room."""

from collections.abc import Callable

from unpad.state.prefix_cache import PrefixCache, PrefixKey
from unpad.state.store import SequenceState, StateStore


class KVCacheManager:
    def __init__(self, store: StateStore, prefix_cache_bytes: int) -> None:
        """`prefix_cache_bytes` is 0 to turn prefix caching off."""
        self.store = store
        self.prefixes = PrefixCache(store, prefix_cache_bytes)
        self.caches_prefixes = prefix_cache_bytes > 0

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

    def cache_prefix(self, key: PrefixKey, state: SequenceState) -> None:
        """Keeps a snapshot of the state. `key` must start with the state's tokens."""
        if self.caches_prefixes and state.length:
            self.prefixes.insert(key.prefix(state.length), state)
            self._evict_while(self.prefixes.is_over_limit)

    def _evict_while(self, needed: Callable[[], bool]) -> None:
        while needed() and self.prefixes.evict():
            pass
