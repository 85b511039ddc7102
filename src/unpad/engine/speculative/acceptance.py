"""How often each kind of guess has been right lately."""

from collections.abc import Sequence


class AcceptanceRate:
    """Running means, which start from `rates` as if those were `weight` outcomes each."""

    __slots__ = ("_counts", "_memory", "_parent", "rates")

    def __init__(
        self,
        rates: Sequence[float],
        weight: int = 8,
        memory: int = 200,
        parent: "AcceptanceRate | None" = None,
    ) -> None:
        self.rates = list(rates)
        self._counts = [weight] * len(rates)
        self._memory = memory
        self._parent = parent

    def for_a_sequence(self, weight: int) -> "AcceptanceRate":
        """Starts from what all sequences have shown, follows its own quickly, and reports back."""
        odds = AcceptanceRate(self.rates, memory=48, parent=self)
        odds._counts = [min(count, weight) for count in self._counts]
        return odds

    def record(self, kind: int, right: bool) -> None:
        count = self._counts[kind] = min(self._counts[kind] + 1, self._memory)
        self.rates[kind] += (right - self.rates[kind]) / count
        if self._parent:
            self._parent.record(kind, right)
