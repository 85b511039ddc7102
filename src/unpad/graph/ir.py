"""Values, weights, state and the list of nodes that connects them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import TypeVar

T = TypeVar("T")


class Rows(Enum):
    TOKENS = "tokens"  # one per token of the step
    OUTPUTS = "outputs"  # one per row that needs logits


@dataclass(frozen=True, eq=False)
class Value:
    """Rows by width. There is no other shape, so padding and masks cannot be written."""

    width: int
    rows: Rows = Rows.TOKENS


@dataclass(frozen=True)
class Weight:
    """A parameter under transformers' name and shape. A tied one is the same Weight used twice."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False  # a matrix stored as inputs x outputs, as GPT-2's are
    stacked: bool = False  # one matrix for each expert: experts x outputs x inputs
    fixed: bool = False  # a buffer in transformers: saved, but not trained

    @property
    def is_matrix(self) -> bool:
        return self.stacked or len(self.shape) == 2

    @property
    def outputs(self) -> int:
        """For a stacked weight, those of all experts together."""
        return self.shape[0] * self.shape[1] if self.stacked else self.shape[self.transposed]

    @property
    def inputs(self) -> int:
        return self.shape[0 if self.transposed else -1]


@dataclass(frozen=True)
class KVCache:
    """One layer's keys and values, kept in pages."""

    name: str
    heads: int
    head_size: int
    window: int | None = None  # a query sees this many keys, its own included


@dataclass(frozen=True)
class RecurrentState:
    """One op's recurrent state, kept in float32 in a slot. Back ends choose the order in memory."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Op:
    """What a node computes. The subclasses are in ops.py."""

    def find(self, kind: type[T]) -> Iterator[T]:
        """The weights, caches or states that this op names, those of fused ops included."""
        for field in vars(self).values():
            for item in field if isinstance(field, tuple) else (field,):
                if isinstance(item, kind):
                    yield item
                elif isinstance(item, Op):
                    yield from item.find(kind)


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    output: Value | None  # None for an op that only writes state
    scope: str = ""  # the dotted path of the module that it belongs to


@dataclass(frozen=True)
class Graph:
    """Nodes in the order that they run. The last is the head."""

    nodes: tuple[Node, ...]

    def find(self, kind: type[T]) -> list[T]:
        return list(dict.fromkeys(item for node in self.nodes for item in node.op.find(kind)))

    def cache_groups(self) -> list[list[KVCache]]:
        """Caches by window, global ones first. Each group has a page table of its own."""
        groups: dict[int, list[KVCache]] = defaultdict(list)
        for cache in self.find(KVCache):
            groups[cache.window or 0].append(cache)
        return [groups[window] for window in sorted(groups)]

    def consumers(self) -> dict[Value, list[Node]]:
        found: dict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                found[value].append(node)
        return found

    def producers(self) -> dict[Value, Node]:
        return {node.output: node for node in self.nodes if node.output is not None}
