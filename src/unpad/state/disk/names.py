"""Names the file of each page and slot of a key, and finds the longest prefix that has them all.

A name is a hash of everything before the page, then the pool, then four digits for each of the
page's tokens. So prompts share the files of their common pages, and the stored page that shares
most tokens with a prompt's is its neighbour in the sorted names. A file's label has the whole hash
and tokens, so names that collide cost only a miss.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from unpad.ragged import PAGE_TOKENS, first_page_seen, pages_for
from unpad.state.disk.folder import Folder
from unpad.state.prefix_cache import PrefixKey
from unpad.state.store import StateStore

_HASH_DIGITS = 24
_STEM_DIGITS = _HASH_DIGITS + 2
_TOKEN_DIGITS = 4
_TOKEN_BYTES = 4
_MIXER = np.uint32(0x9E3779B1)


class Entry(NamedTuple):
    """A page, or a slot, which is filed under the page of its last token."""

    pool: int
    page: int  # its place in the sequence
    name: str
    label: bytes


class Names:
    def __init__(self, identity: bytes, key: PrefixKey) -> None:
        self.length = key.length
        self._tokens = key.tokens
        mixed = np.frombuffer(key.tokens, np.uint32) * _MIXER >> 16
        self._digits = mixed.astype(">u2").tobytes().hex()
        self._hashes = [hashlib.sha256(identity + hashlib.sha256(key.namespace).digest()).digest()]
        step = PAGE_TOKENS * _TOKEN_BYTES
        for start in range(0, len(key.tokens) - step, step):
            page = key.tokens[start : start + step]
            self._hashes.append(hashlib.sha256(self._hashes[-1] + page).digest())

    def entry(self, pool: int, page: int, length: int) -> Entry:
        """For a sequence of this length."""
        start, stop = page * PAGE_TOKENS, min((page + 1) * PAGE_TOKENS, length)
        before = self._hashes[page] + bytes([pool])
        digits = self._digits[start * _TOKEN_DIGITS : stop * _TOKEN_DIGITS]
        name = f"{before.hex()[:_HASH_DIGITS]}{pool:02x}{digits}"
        label = before + self._tokens[start * _TOKEN_BYTES : stop * _TOKEN_BYTES]
        return Entry(pool, page, name, label)


def closest(folder: Folder, name: str) -> tuple[int, str]:
    """How many tokens the closest stored page shares with this one, and its name."""
    if name in folder:
        return (len(name) - _STEM_DIGITS) // _TOKEN_DIGITS, name
    found = ((_shared_tokens(name, other), other) for other in folder.neighbours(name))
    return max(found, default=(0, name))


def _shared_tokens(name: str, other: str) -> int:
    stops = range(_STEM_DIGITS + _TOKEN_DIGITS, len(name) + 1, _TOKEN_DIGITS)
    return bisect_left(stops, True, key=lambda stop: not other.startswith(name[:stop]))


def shorter_names(name: str) -> Iterator[str]:
    """Of the same page, when it had fewer tokens."""
    stops = range(_STEM_DIGITS + _TOKEN_DIGITS, len(name), _TOKEN_DIGITS)
    return (name[:stop] for stop in stops)


class Search:
    """What a folder has of a key. Memory has `held` whole pages of each group with no window."""

    def __init__(self, folder: Folder, store: StateStore, names: Names, held: int) -> None:
        self._folder, self._store, self._names, self._held = folder, store, names, held
        unwindowed = [pool for pool, window in enumerate(store.windows) if not window]
        self._reach = min(map(self._reach_of, unwindowed), default=names.length)
        # Tokens in common with a stored sequence, even if it cannot be restored to there.
        self.shared = self._reach if unwindowed else 0

    def longest(self, least: int, usable: Callable[[int], int]) -> tuple[int, list[Entry]]:
        """The longest prefix of at least `least` tokens that is whole, and its files; or 0.
        `usable` rounds a length down to one at which a sequence may resume."""
        store, groups = self._store, range(len(self._store.windows))
        for page in reversed(range((least - 1) // PAGE_TOKENS, pages_for(self._reach))):
            start = page * PAGE_TOKENS
            shared = min(self._shared(pool, page) for pool in range(len(store.pools)))
            for length in range(start + shared, max(start, least - 1), -1):
                slot = [self._names.entry(len(groups), page, length)] if store.slots else []
                if usable(length) != length or any(it.name not in self._folder for it in slot):
                    continue
                if all(self._has_window(pool, length) for pool in groups):
                    return length, [
                        it for pool in groups for it in self._pages(pool, length)
                    ] + slot
        return 0, []

    def _shared(self, pool: int, page: int) -> int:
        return closest(self._folder, self._names.entry(pool, page, self._names.length).name)[0]

    def _reach_of(self, pool: int) -> int:
        for page in range(self._held, pages_for(self._names.length)):
            if (shared := self._shared(pool, page)) < PAGE_TOKENS:
                return page * PAGE_TOKENS + shared
        return self._names.length

    def _has_window(self, pool: int, length: int) -> bool:
        window = self._store.windows[pool]
        pages = range(first_page_seen(length, window), pages_for(length) - 1) if window else ()
        return all(self._shared(pool, page) == PAGE_TOKENS for page in pages)

    def _pages(self, pool: int, length: int) -> Iterator[Entry]:
        window = self._store.windows[pool]
        first = first_page_seen(length, window) if window else self._held
        for page in range(first, pages_for(length)):
            entry = self._names.entry(pool, page, length)
            yield entry._replace(name=closest(self._folder, entry.name)[1])
