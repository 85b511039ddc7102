"""Reference-counted pages or slots."""

from collections.abc import Iterable

from unpad.ragged import NOWHERE


class Pool:
    """References from sequences (`live`) and from the prefix cache are counted separately."""

    def __init__(self, capacity: int, unit_bytes: int) -> None:
        self.capacity = capacity
        self.unit_bytes = unit_bytes
        self.live: dict[int, int] = {}
        self.cached: dict[int, int] = {}
        # Freed units are reused first, so new memory is touched only when peak use grows.
        self._freed: list[int] = []
        self._touched = 0

    @property
    def free(self) -> int:
        return len(self._freed) + self.capacity - self._touched

    @property
    def obtainable(self) -> int:
        """Units that are free, or that eviction could free."""
        return self.capacity - len(self.live)

    def take(self) -> int:
        if self._freed:
            unit = self._freed.pop()
        else:
            assert self._touched < self.capacity
            unit = self._touched
            self._touched += 1
        self.live[unit] = 1
        return unit

    def is_shared(self, unit: int) -> bool:
        return self.live[unit] > 1 or unit in self.cached

    def hold(self, units: Iterable[int], *, cached: bool = False) -> None:
        counts = self.cached if cached else self.live
        for unit in units:
            if unit != NOWHERE:
                counts[unit] = counts.get(unit, 0) + 1

    def release(self, units: Iterable[int], *, cached: bool = False) -> None:
        counts, others = (self.cached, self.live) if cached else (self.live, self.cached)
        for unit in units:
            if unit == NOWHERE:
                continue
            if counts[unit] > 1:
                counts[unit] -= 1
                continue
            del counts[unit]
            if unit not in others:
                self._freed.append(unit)
