"""What a server remembers between requests, in a bounded amount of memory."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

MAX_BYTES = 128 << 20
# What Python's own objects take.
_ENTRY_BYTES, _PART_BYTES, _REFERENCE_BYTES = 256, 192, 8


@dataclass(slots=True)
class _Part:
    data: bytes
    references: int = 0


class Store:
    """Lists of byte strings by key. Any thread may use it, and the least recently used go first.

    Equal parts are held once, so a conversation that is stored at every turn grows linearly.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self.max_bytes, self.bytes = max_bytes, 0
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, list[_Part]] = OrderedDict()
        self._parts: dict[bytes, _Part] = {}

    def put(self, key: str, parts: Iterable[bytes]) -> bool:
        """False if the entry alone is over the limit. Then nothing changes."""
        listed = list(parts)
        own = _ENTRY_BYTES + _REFERENCE_BYTES * len(listed)
        if own + sum(_PART_BYTES + len(data) for data in set(listed)) > self.max_bytes:
            return False
        with self._lock:
            self._remove(key)
            self._entries[key] = list(map(self._share, listed))
            self.bytes += own
            while self.bytes > self.max_bytes:
                self._remove(next(iter(self._entries)))
        return True

    def get(self, key: str) -> list[bytes] | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return [part.data for part in self._entries[key]]

    def delete(self, key: str) -> bool:
        """Whether there was such an entry."""
        with self._lock:
            return self._remove(key)

    def _share(self, data: bytes) -> _Part:
        if (part := self._parts.get(data)) is None:
            part = self._parts[data] = _Part(data)
            self.bytes += _PART_BYTES + len(data)
        part.references += 1
        return part

    def _remove(self, key: str) -> bool:
        if (parts := self._entries.pop(key, None)) is None:
            return False
        self.bytes -= _ENTRY_BYTES + _REFERENCE_BYTES * len(parts)
        for part in parts:
            part.references -= 1
            if not part.references:
                del self._parts[part.data]
                self.bytes -= _PART_BYTES + len(part.data)
        return True
