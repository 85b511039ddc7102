"""How many drafted rows pay, from what steps have been measured to cost.

A step's load is its rows without drafts. Costs are in units of a plain step of the same load that
ran shortly before, which cancels the context's length and the machine's mood.
"""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median_low

# The load at which arithmetic takes as long as reading the weights. Only a starting point: until a
# size of step has been timed, each further row is taken to cost 1 / (load + knee).
CPU_KNEE, GPU_KNEE = 7, 120

_TRUST = 0.93  # expected gains count for this much, so that a tie goes to not drafting
_REFERENCE_STEPS = 96  # a plain step's time is good for this long
_COST_STEPS = 2048  # a cost is then forgotten, so that a size that was dear is tried again
_SPELL, _SPELL_STEPS = 1.2, 16  # or this soon, if it has been this many times lower before
_GUESS = 0  # in place of a number of drafted rows: one round of a guesser


class _Samples:
    __slots__ = ("lowest", "taken_at", "typical", "values")

    def __init__(self, *first: float) -> None:
        self.values = deque(first, maxlen=5)
        self.typical, self.lowest, self.taken_at = 0.0, math.inf, 0

    def add(self, value: float, now: int) -> None:
        self.values.append(value)
        self.typical, self.taken_at = median_low(self.values), now
        if len(self.values) == self.values.maxlen:
            self.lowest = min(self.lowest, self.typical)


class DraftCostModel:
    def __init__(self, knee: int) -> None:
        self._knee = knee
        self._now = 0  # in steps
        self._plain: dict[int, _Samples] = {}  # seconds, by load
        self._costs: dict[tuple[int, int], _Samples] = {}  # by class of load and drafted rows

    def row_cost(self, load: int) -> float:
        return 1 / (load + self._knee)

    def may_draft(self, load: int, *, decoding: bool) -> bool:
        """Not if a row costs about what it could gain, nor if a plain step is due to be timed."""
        if load * self.row_cost(load) >= _TRUST:
            return False
        return not decoding or self.plain_seconds(load) is not None

    def plain_seconds(self, load: int) -> float | None:
        plain = self._plain.get(load)
        return plain.typical if plain and self._now - plain.taken_at < _REFERENCE_STEPS else None

    def guess_cost(self, load: int, assumed: float) -> float:
        kind = _class_of(load)
        forgotten = self._costs.get((kind, _GUESS))
        hoped = min(assumed, forgotten.typical) if forgotten else assumed
        return self._measured(kind, _GUESS) or hoped

    def best(self, load: int, chances: Sequence[float], spent: float = 0) -> tuple[int, float]:
        """How many of the rows to run, likeliest first, and the merit of that.

        A chance is that of a row's token and all before it being right. `spent` went on guessing.
        """
        row_cost, kind = self.row_cost(load), _class_of(load)
        tokens, cost, best = 1.0, 1.0, (0, _merit(1, 1 + spent))
        for rows, chance in enumerate(chances, 1):
            tokens += _TRUST * chance / load
            cost = self._measured(kind, rows) or cost + row_cost
            if (merit := _merit(tokens, cost + spent)) > best[1]:
                best = rows, merit
        return best

    def record_step(self, load: int, drafted: int, seconds: float, *, decoding: bool) -> None:
        self._now += 1
        if not decoding:
            self._plain.clear()  # other sequences are about to run
        elif not drafted:
            if self.plain_seconds(load) is None:
                self._plain[load] = _Samples()
            self._plain[load].add(seconds, self._now)
        elif plain := self.plain_seconds(load):
            row_cost = self.row_cost(load)
            # Noise must not make a row look free.
            cost = max(seconds / plain, 1 + drafted * row_cost / 4)
            if self._measured(_class_of(load), drafted) is None:
                row_cost = max(row_cost, self._cheapest_row(_class_of(load)))
            self._record(load, drafted, cost, 1 + drafted * row_cost)

    def record_guess(self, load: int, seconds: float, assumed: float) -> None:
        if plain := self.plain_seconds(load):
            self._record(load, _GUESS, seconds / plain, assumed)

    def _cheapest_row(self, kind: int) -> float:
        """Where every size so far has been dear, one dear step of another is believed."""
        sizes = (rows for load, rows in self._costs if load == kind and rows != _GUESS)
        costs = ((cost - 1) / rows for rows in sizes if (cost := self._measured(kind, rows)))
        return min(costs, default=0)

    def _record(self, load: int, rows: int, cost: float, assumed: float) -> None:
        """What was assumed counts as a sample, so that one slow step rules nothing out."""
        key = _class_of(load), rows
        if self._measured(*key) is None:
            self._costs[key] = _Samples(*[assumed] * (2 if rows == _GUESS else 1))
        self._costs[key].add(cost, self._now)

    def _measured(self, kind: int, rows: int) -> float | None:
        samples = self._costs.get((kind, rows))
        if samples is None:
            return None
        steps = _SPELL_STEPS if samples.typical > _SPELL * samples.lowest else _COST_STEPS
        return samples.typical if self._now - samples.taken_at < steps else None


def _merit(tokens: float, cost: float) -> float:
    """The speed-up, or else 1 less the steps lost: a ratio would throw good time after bad."""
    return tokens / cost if tokens >= cost else 1 + tokens - cost


def _class_of(load: int) -> int:
    """Small loads each have their own costs, since kernels work in tiles of a few rows."""
    shift = max(load.bit_length() - 3, 0)
    return load >> shift << shift
