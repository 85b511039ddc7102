"""Lays sequences out as a forest, in which a prefix that several have appears once."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Tokens = NDArray[Any]


class Forest(NamedTuple):
    tokens: Tokens
    positions: Indices
    offsets: Indices  # of the segments, in depth-first order
    parents: Indices  # the segment that each one continues, or -1
    rows: list[Indices]  # of each sequence's tokens

    @classmethod
    def of(cls, sequences: Sequence[Tokens]) -> "Forest":
        order, shared = in_prefix_order(sequences)
        rows = [np.empty(0, np.int64)] * len(sequences)
        path, size = rows[0], 0
        forks = {}  # by the first row that a sequence adds, the row before it in that sequence
        for index, common in zip(order, shared, strict=True):
            added = len(sequences[index]) - common
            if added:
                forks[size] = int(path[common - 1]) if common else -1
            path = rows[index] = np.concatenate([path[:common], np.arange(size, size + added)])
            size += added
        tokens, positions = np.empty(size, np.int64), np.empty(size, np.int64)
        for sequence, own in zip(sequences, rows, strict=True):
            tokens[own], positions[own] = sequence, np.arange(len(own))
        starts = sorted({*forks, *(row + 1 for row in forks.values())})
        before = [forks.get(start, start - 1) for start in starts]
        parents = np.searchsorted(starts, before, "right") - 1
        return cls(tokens, positions, np.array([*starts, size]), parents, rows)

    def paths(self) -> Indices:
        """[2, n]: a sequence above each of the segments that it is made of."""
        segments = np.repeat(np.arange(len(self.parents)), np.diff(self.offsets))
        paths = [np.unique(segments[own]) for own in self.rows]
        owners = np.repeat(np.arange(len(paths)), list(map(len, paths)))
        return np.stack([owners, np.concatenate(paths)])


def in_prefix_order(sequences: Sequence[Tokens]) -> tuple[list[int], list[int]]:
    """A depth-first order, and how many tokens each in that order shares with those before it."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    return order, [0, *(shared_length(sequences[a], sequences[b]) for a, b in pairwise(order))]


def shared_length(one: Tokens, other: Tokens) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length
