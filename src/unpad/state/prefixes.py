"""The prefix cache: checkpoints of sequences, found by their tokens.

The keys are kept sorted, so the one that shares most with a prompt lies next to where the prompt
would go. Keys and values can be cut back to any length; recurrent state and windows serve only a
prompt that begins with the whole checkpoint.
"""

from array import array
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unpad.state.store import SequenceState, StateStore

_TOKEN_BYTES = 4
MAX_CHECKPOINTS = 4096
# Checkpoints share pages but not keys, so the keys have a limit of their own.
_MAX_KEY_BYTES = 8 << 20


def key_of(tokens: Sequence[int]) -> bytes:
    return array("i", tokens).tobytes()


def common_length(a: bytes, b: bytes) -> int:
    """How many tokens two keys begin with in common."""
    length = min(len(a), len(b)) // _TOKEN_BYTES
    if not length or a[:_TOKEN_BYTES] != b[:_TOKEN_BYTES]:
        return 0
    differs = np.frombuffer(a, np.int32, length) != np.frombuffer(b, np.int32, length)
    first = int(differs.argmax())
    return first if differs[first] else length


def begin_alike(a: bytes, b: bytes, tokens: int) -> bool:
    """Much quicker than common_length, for ruling pairs out."""
    return a[: tokens * _TOKEN_BYTES] == b[: tokens * _TOKEN_BYTES]


@dataclass(frozen=True, slots=True)
class Match:
    key: bytes  # of the checkpoint to restore
    length: int  # tokens that it gives; 0 for a miss
    seen: int  # tokens that some checkpoint shares, whether or not it can give them


class PrefixCache:
    def __init__(self, store: StateStore, limit_bytes: int) -> None:
        self._store = store
        self._limit_bytes = limit_bytes
        self._keys: list[bytes] = []
        self._key_bytes = 0
        self._states: OrderedDict[bytes, SequenceState] = OrderedDict()  # least recent first

    def match(self, key: bytes, most: int) -> Match:
        """The longest prefix of at most `most` tokens that is valid in every group."""
        key = key[: most * _TOKEN_BYTES]
        index = bisect_left(self._keys, key)
        best, seen = Match(b"", 0, 0), 0
        for other in self._keys[max(index - 1, 0) : index + 1]:
            shared = common_length(key, other)
            seen = max(seen, shared)
            if shared > best.length and self._store.can_rewind(self._states[other], shared):
                best = Match(other, shared, 0)
        whole = self._longest_prefix(key) if best.length < seen else b""
        if len(whole) > best.length * _TOKEN_BYTES:
            return Match(whole, len(whole) // _TOKEN_BYTES, seen)
        return Match(best.key, best.length, seen)

    def restore(self, match: Match) -> SequenceState:
        if not match.length:
            return self._store.new()
        self._states.move_to_end(match.key)
        return self._store.fork(self._states[match.key], match.length)

    def refresh(self, key: bytes, length: int) -> None:
        """Counts the checkpoint of the key's first `length` tokens, if there is one, as used."""
        if (key := key[: length * _TOKEN_BYTES]) in self._states:
            self._states.move_to_end(key)

    def remember(self, key: bytes, state: SequenceState) -> None:
        """`key` holds the state's tokens, and may go on past them."""
        key = key[: state.length * _TOKEN_BYTES]
        if not key:
            return
        index = bisect_left(self._keys, key)
        after = self._keys[index] if index < len(self._keys) else b""
        if after == key or (self._store.rewinds and after.startswith(key)):
            return self._states.move_to_end(after)
        if self._store.rewinds and index and key.startswith(self._keys[index - 1]):
            self._drop(self._keys[index - 1])
        insort(self._keys, key)
        self._key_bytes += len(key)
        self._states[key] = self._store.fork(state, cached=True)
        while self._is_over_limit():
            self.evict()

    def evict(self) -> bool:
        """Drops the least recently used checkpoint. False if there is none."""
        if not self._states:
            return False
        self._drop(next(iter(self._states)))
        return True

    def clear(self) -> None:
        while self.evict():
            pass

    def _drop(self, key: bytes) -> None:
        self._store.release(self._states.pop(key))
        del self._keys[bisect_left(self._keys, key)]
        self._key_bytes -= len(key)

    def _is_over_limit(self) -> bool:
        held = sum(len(pool.cached) * pool.unit_bytes for pool in self._store.pools)
        return (
            held > self._limit_bytes
            or len(self._keys) > MAX_CHECKPOINTS
            or self._key_bytes > _MAX_KEY_BYTES
        )

    def _longest_prefix(self, key: bytes) -> bytes:
        while index := bisect_right(self._keys, key):
            before = self._keys[index - 1]
            if key.startswith(before):
                return before
            key = key[: common_length(key, before) * _TOKEN_BYTES]
        return b""
