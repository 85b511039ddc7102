"""A step is a ragged batch: sequences laid end to end, with no padding."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int32]

PAGE_TOKENS = 32
NOWHERE = -1


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def first_page_seen(position: int, window: int | None) -> int:
    """The oldest page that a query at this position attends to."""
    return max(0, position - window + 1) // PAGE_TOKENS if window else 0


def indices(values: Iterable[int]) -> Indices:
    return np.fromiter(values, np.int32)


@dataclass(frozen=True, slots=True)
class ImageRows:
    """The rows of a batch that stand for pictures."""

    rows: Indices  # ascending
    features: NDArray[np.float32]  # for each of them, every slot of ops.ImageFeatures, side by side
    # For each of them, the position of its picture's last row, which must be in the batch too.
    # None if attention within pictures is causal.
    visible: Indices | None = None


@dataclass(frozen=True, slots=True)
class RaggedBatch:
    """Lengths 3 and 2 have offsets [0, 3, 5] and, from scratch, positions [0, 1, 2, 0, 1]."""

    tokens: Indices
    positions: Indices
    offsets: Indices
    output_rows: Indices  # ascending; the rows that need logits or named outputs
    inputs: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)  # rows x width each
    images: ImageRows | None = None
    rotary: Indices | None = None  # M-RoPE's positions, [rows, 3]; None if all are `positions`
    adapters: Indices | None = None  # each sequence's, by its place in Model.adapters, or NOWHERE

    @classmethod
    def of(
        cls,
        sequences: Sequence[Sequence[int]],
        starts: Sequence[int] | None = None,
        output_rows: Iterable[int] | None = None,
        inputs: Mapping[str, NDArray[np.float32]] | None = None,
    ) -> "RaggedBatch":
        """By default every sequence starts at position 0 and every row is an output."""
        tokens: list[int] = []
        positions: list[int] = []
        offsets = [0]
        for sequence, start in zip(sequences, starts or [0] * len(sequences), strict=True):
            tokens += sequence
            positions += range(start, start + len(sequence))
            offsets.append(len(tokens))
        rows = range(len(tokens)) if output_rows is None else output_rows
        return cls(
            indices(tokens), indices(positions), indices(offsets), indices(rows), inputs or {}
        )


@dataclass(frozen=True, slots=True)
class PageTable:
    """Where one cache group keeps each sequence's keys and values.

    Position p of sequence s is in page `pages[offsets[s] + p // PAGE_TOKENS]`. A page that has
    left the group's window is NOWHERE.
    """

    pages: Indices
    offsets: Indices
    copies: Indices  # source, target, source, target...: copied in order, before the step
    # For a group that is not indexed by the sequences' own positions: how many rows each one sees.
    lengths: Indices = field(default_factory=lambda: indices(()))

    @classmethod
    def of(cls, pages: Sequence[Sequence[int]], lengths: Iterable[int] = ()) -> "PageTable":
        offsets = indices(accumulate(map(len, pages), initial=0))
        return cls(indices(chain.from_iterable(pages)), offsets, indices(()), indices(lengths))

    @classmethod
    def unused(cls, sequences: int) -> "PageTable":
        return cls.of([()] * sequences, [0] * sequences)


@dataclass(frozen=True, slots=True)
class StateMap:
    """Where the sequences of a batch keep their state."""

    tables: tuple[PageTable, ...]  # one per cache group
    # A recurrent op starts from the source slot (zeros if NOWHERE) and leaves its state in the
    # target slot. A slot that is written is no other sequence's source. Empty without such ops.
    source_slots: Indices
    target_slots: Indices
    # Recurrent ops save these rows' inputs in the replay buffer, in order, until the next step.
    replay_rows: Indices = field(default_factory=lambda: indices(()))


class Replay(NamedTuple):
    """Advances the state in slot `source` over some replay buffer rows, into slot `target`."""

    first: int
    rows: int
    source: int
    target: int
