"""The prefix cache: snapshots of sequences' state, found by their tokens.

Keys are kept sorted, so the key that shares most with a prompt is a neighbour of the prompt's own.
A KV cache can be rewound to any length. Recurrent state and sliding windows cannot, so their
snapshots serve only prompts that start with all of the snapshot's tokens.
"""

from array import array
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unpad.ragged import PAGE_TOKENS
from unpad.state.store import SequenceState, StateStore

_TOKEN_BYTES = 4
MAX_SNAPSHOTS = 4096
# Snapshots share pages but not keys, so keys need a limit of their own.
_MAX_KEY_BYTES = 8 << 20


class PrefixKey(NamedTuple):
    namespace: bytes  # whatever else the state depends on; different namespaces never match
    tokens: bytes

    @classmethod
    def of(cls, tokens: Sequence[int], namespace: bytes = b"") -> "PrefixKey":
        return cls(namespace, array("i", tokens).tobytes())

    @property
    def length(self) -> int:
        return len(self.tokens) // _TOKEN_BYTES

    def prefix(self, length: int) -> "PrefixKey":
        return PrefixKey(self.namespace, self.tokens[: length * _TOKEN_BYTES])

    def extended(self, tokens: Sequence[int]) -> "PrefixKey":
        return PrefixKey(self.namespace, self.tokens + array("i", tokens).tobytes())

    def startswith(self, other: "PrefixKey") -> bool:
        return self.namespace == other.namespace and self.tokens.startswith(other.tokens)

    def common_length(self, other: "PrefixKey") -> int:
        if not (length := min(self.length, other.length)) or not self.startswith(other.prefix(1)):
            return 0
        ours, theirs = (np.frombuffer(key.tokens, np.int32, length) for key in (self, other))
        first = int((differs := ours != theirs).argmax())
        return first if differs[first] else length


class Match(NamedTuple):
    key: PrefixKey  # of the snapshot to restore
    length: int  # tokens that the snapshot provides; 0 for a miss
    shared: int  # tokens in common with the closest snapshot, even if it cannot rewind to there


class PrefixCache:
    def __init__(self, store: StateStore, limit_bytes: int) -> None:
        self._store = store
        self._limit_bytes = limit_bytes
        self._keys: list[PrefixKey] = []
        self._key_bytes = 0
        self._states: OrderedDict[PrefixKey, SequenceState] = OrderedDict()  # least recent first

    @property
    def oldest(self) -> PrefixKey | None:
        """The key that `evict` takes next."""
        return next(iter(self._states), None)

    def match(self, key: PrefixKey) -> Match:
        """The longest cached prefix of the key that is valid in every cache group."""
        index = bisect_left(self._keys, key)
        best, length, shared = key, 0, 0
        for other in self._keys[max(index - 1, 0) : index + 1]:
            common = key.common_length(other)
            shared = max(shared, common)
            if common > length and self._store.can_rewind(self._states[other], common):
                best, length = other, common
        if length < shared and (whole := self._longest_whole_prefix(key)).length > length:
            best, length = whole, whole.length
        return Match(best, length, shared)

    def restore(self, match: Match) -> SequenceState:
        if not match.length:
            return self._store.new()
        self.touch(match.key)
        return self._store.fork(self._states[match.key], match.length)

    def touch(self, key: PrefixKey) -> SequenceState | None:
        """Marks the key's snapshot, if there is one, as recently used."""
        if key in self._states:
            self._states.move_to_end(key)
        return self._states.get(key)

    def insert(self, key: PrefixKey, state: SequenceState) -> None:
        if covering := self._covering(key):
            self.touch(covering)
            return
        index = bisect_left(self._keys, key)
        if self._store.rewinds and index and key.startswith(self._keys[index - 1]):
            self._store.release(self._pop(self._keys[index - 1]))
        self._add(key, self._store.fork(state, cached=True))

    def is_over_limit(self) -> bool:
        return (
            self._store.cached_bytes > self._limit_bytes
            or len(self._keys) > MAX_SNAPSHOTS
            or self._key_bytes > _MAX_KEY_BYTES
        )

    def evict(self) -> bool:
        """Frees the last page of the least recently used snapshot, or all of it if it cannot be
        rewound. False if the cache is empty."""
        if not self._states:
            return False
        state = self._pop(key := next(iter(self._states)))
        key = key.prefix((state.length - 1) // PAGE_TOKENS * PAGE_TOKENS)
        if key.length and self._store.frees_last_page(state) and not self._covering(key):
            self._store.trim(state, key.length)
            self._add(key, state)
            self._states.move_to_end(key, last=False)
        else:
            self._store.release(state)
        return True

    def clear(self) -> None:
        while self._keys:
            self._store.release(self._pop(self._keys[-1]))

    def _add(self, key: PrefixKey, state: SequenceState) -> None:
        insort(self._keys, key)
        self._key_bytes += len(key.tokens)
        self._states[key] = state

    def _pop(self, key: PrefixKey) -> SequenceState:
        del self._keys[bisect_left(self._keys, key)]
        self._key_bytes -= len(key.tokens)
        return self._states.pop(key)

    def _covering(self, key: PrefixKey) -> PrefixKey | None:
        """A cached key that makes a snapshot of this one redundant."""
        for other in self._keys[(index := bisect_left(self._keys, key)) : index + 1]:
            if other == key or (self._store.rewinds and other.startswith(key)):
                return other
        return None

    def _longest_whole_prefix(self, key: PrefixKey) -> PrefixKey:
        while key.length and (index := bisect_right(self._keys, key)):
            before = self._keys[index - 1]
            if key.startswith(before):
                return before
            key = key.prefix(key.common_length(before))
        return key.prefix(0)
