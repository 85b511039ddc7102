"""How often draft tokens have been accepted lately, in buckets of similar confidence."""

from collections.abc import Sequence


class AcceptanceRate:
    """Moving averages over about `_memory` outcomes. The first `rates` count as `weight` each."""

    __slots__ = ("_counts", "_memory", "_parent", "rates")

    def __init__(
        self, rates: Sequence[float], weight: int = 8, parent: "AcceptanceRate | None" = None
    ) -> None:
        self.rates = list(rates)
        self._counts = [weight] * len(rates)
        self._memory = 48 if parent else 200
        self._parent = parent

    def for_sequence(self, weight: int) -> "AcceptanceRate":
        """One sequence's rates. They start from these, adapt faster, and update these too."""
        own = AcceptanceRate(self.rates, parent=self)
        own._counts = [min(count, weight) for count in self._counts]
        return own

    def record(self, bucket: int, accepted: bool) -> None:
        count = self._counts[bucket] = min(self._counts[bucket] + 1, self._memory)
        self.rates[bucket] += (accepted - self.rates[bucket]) / count
        if self._parent:
            self._parent.record(bucket, accepted)
