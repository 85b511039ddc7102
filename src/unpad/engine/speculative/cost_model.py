"""Chooses how many draft tokens to verify, from measured step times.

A step's load is its number of rows without drafts. Costs are relative to a recent step of the same
load with no drafts (a plain step), which factors out the context length and the machine's speed.
"""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median_low

# The load at which compute takes as long as reading the weights. Until a draft length has been
# timed, each extra row is assumed to cost 1 / (load + knee).
CPU_KNEE, GPU_KNEE = 7, 120
_DISCOUNT = 0.93  # on expected gains, so that a near tie goes to not drafting
_PLAIN_EXPIRY = 96  # steps for which a plain step's time stays valid
_COST_EXPIRY = 2048  # costs expire, so that slow draft lengths are measured again
_OUTLIER, _OUTLIER_EXPIRY = 1.2, 16  # a cost this many times its lowest expires much sooner
_REVISION_STEPS = 6  # for this long after it was measured, plain steps can lower a cost
_PROPOSER = 0  # in place of a draft length: the key for one call of the proposer


class _Samples:
    __slots__ = ("lowest", "median", "taken_at", "values")

    def __init__(self, *first: float) -> None:
        self.values = deque(first, maxlen=5)
        self.median, self.lowest, self.taken_at = 0.0, math.inf, 0

    def add(self, value: float, now: int) -> None:
        self.values.append(value)
        self.median, self.taken_at = median_low(self.values), now
        if len(self.values) == self.values.maxlen:
            self.lowest = min(self.lowest, self.median)

    def scale(self, factor: float, floor: float) -> None:
        self.values = deque((max(it * factor, floor) for it in self.values), self.values.maxlen)
        self.median = median_low(self.values)


class DraftCostModel:
    def __init__(self, knee: int) -> None:
        self._knee = knee
        self._now = 0  # in steps
        self._plain: dict[int, _Samples] = {}  # seconds, by load
        self._costs: dict[tuple[int, int], _Samples] = {}  # by load bucket and draft length
        # By load and draft length: the plain step's time that a recent cost is relative to.
        self._references: dict[tuple[int, int], float] = {}

    def row_cost(self, load: int) -> float:
        return 1 / (load + self._knee)

    def may_draft(self, load: int, *, decode_only: bool) -> bool:
        """False if a row costs as much as it could save, or if a plain step must be timed."""
        if load * self.row_cost(load) >= _DISCOUNT:
            return False
        return not decode_only or self.plain_seconds(load) is not None

    def plain_seconds(self, load: int) -> float | None:
        plain = self._plain.get(load)
        return plain.median if plain and self._now - plain.taken_at < _PLAIN_EXPIRY else None

    def proposer_cost(self, load: int, prior: float) -> float:
        bucket = _load_bucket(load)
        expired = self._costs.get((bucket, _PROPOSER))
        optimistic = min(prior, expired.median) if expired else prior
        return self._measured(bucket, _PROPOSER) or optimistic

    def best(self, load: int, chances: Sequence[float], spent: float = 0) -> tuple[int, float]:
        """The best number of draft tokens to verify, and the speed-up expected from that.

        `chances` are in descending order. `spent` is what proposing has already cost.
        """
        row_cost, bucket = self.row_cost(load), _load_bucket(load)
        tokens, cost, best = 1.0, 1.0, (0, _speed_up(1, 1 + spent))
        for rows, chance in enumerate(chances, 1):
            tokens += _DISCOUNT * chance / load
            cost = self._measured(bucket, rows) or cost + row_cost
            if (speed_up := _speed_up(tokens, cost + spent)) > best[1]:
                best = rows, speed_up
        return best

    def record_step(self, load: int, drafted: int, seconds: float, *, decode_only: bool) -> None:
        self._now += 1
        if not decode_only:
            self._plain.clear()  # a prefill changes which sequences run
            self._references.clear()
        elif not drafted:
            if self.plain_seconds(load) is None:
                self._plain[load] = _Samples()
            self._plain[load].add(seconds, self._now)
            if self._references:
                self._revise_costs(load)
        elif plain := self.plain_seconds(load):
            row_cost = self.row_cost(load)
            cost = max(seconds / plain, self._least_cost(load, drafted))
            if self._measured(_load_bucket(load), drafted) is None:
                row_cost = max(row_cost, self._cheapest_row(_load_bucket(load)))
            self._record(load, drafted, cost, 1 + drafted * row_cost)
            self._references[load, drafted] = plain

    def record_proposer(self, load: int, seconds: float, prior: float) -> None:
        if plain := self.plain_seconds(load):
            self._record(load, _PROPOSER, seconds / plain, prior)

    def _least_cost(self, load: int, rows: int) -> float:
        """Noise must not make a row look free."""
        return 1 + rows * self.row_cost(load) / 4

    def _revise_costs(self, load: int) -> None:
        """Drafting stops when it seems slow. If plain steps are then slow too, the machine was."""
        plain = self._plain[load].median
        for (own_load, rows), reference in list(self._references.items()):
            samples = self._costs[_load_bucket(own_load), rows]
            if self._now - samples.taken_at > _REVISION_STEPS:
                del self._references[own_load, rows]
            elif own_load == load and reference < plain:
                samples.scale(reference / plain, self._least_cost(load, rows))
                self._references[load, rows] = plain

    def _cheapest_row(self, bucket: int) -> float:
        """The lowest measured cost of a row, which is the prior for an unmeasured length."""
        sizes = (rows for load, rows in self._costs if load == bucket and rows != _PROPOSER)
        costs = ((cost - 1) / rows for rows in sizes if (cost := self._measured(bucket, rows)))
        return min(costs, default=0)

    def _record(self, load: int, rows: int, cost: float, prior: float) -> None:
        """The prior counts as a sample, so that one slow step does not rule a length out."""
        key = _load_bucket(load), rows
        if self._measured(*key) is None:
            self._costs[key] = _Samples(*[prior] * (2 if rows == _PROPOSER else 1))
        self._costs[key].add(cost, self._now)

    def _measured(self, bucket: int, rows: int) -> float | None:
        samples = self._costs.get((bucket, rows))
        if samples is None:
            return None
        steps = _OUTLIER_EXPIRY if samples.median > _OUTLIER * samples.lowest else _COST_EXPIRY
        return samples.median if self._now - samples.taken_at < steps else None


def _speed_up(tokens: float, cost: float) -> float:
    """Below 1 it is a difference: a ratio would reward more drafting to dilute a sunk cost."""
    return tokens / cost if tokens >= cost else 1 + tokens - cost


def _load_bucket(load: int) -> int:
    """Large loads share costs. Small ones do not, since kernels work in tiles of a few rows."""
    shift = max(load.bit_length() - 3, 0)
    return load >> shift << shift
