"""Sums over lines of the metrics file."""

from collections.abc import Iterable, Mapping
from typing import Any


class Totals:
    def __init__(self, entries: Iterable[Mapping[str, Any]] = ()) -> None:
        self.tokens = self._shared = self._padded = 0
        self.seconds = 0.0
        for entry in entries:
            self.add(entry)

    def add(self, entry: Mapping[str, Any]) -> None:
        self.tokens += entry.get("tokens", 0)
        self._shared += entry.get("shared_tokens", 0)
        self._padded += entry.get("padded_tokens", 0)
        self.seconds += entry.get("seconds", 0)

    @property
    def rate(self) -> float | None:
        return self.tokens / self.seconds if self.seconds else None

    @property
    def padding_saved(self) -> float:
        return 1 - (self.tokens + self._shared) / self._padded if self._padded else 0.0

    @property
    def sharing_saved(self) -> float:
        return self._shared / separate if (separate := self.tokens + self._shared) else 0.0
