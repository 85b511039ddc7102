"""The intermediate representation: values, weights, state, and the nodes that connect them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Literal, TypeVar, get_args

T = TypeVar("T")

# How long a KV cache's rows are kept. "sequence": as long as their sequence. "source": an encoder
# writes them once, for all of a request's sequences to read. "step": for one layer of one step.
Lifetime = Literal["sequence", "source", "step"]


class Rows(Enum):
    TOKENS = "tokens"  # one per token of the step
    OUTPUTS = "outputs"  # one per row that needs logits or named outputs


@dataclass(frozen=True, eq=False)
class Value:
    """A 2-D activation, rows by width. There is no batch axis, and so no padding or mask."""

    width: int
    rows: Rows = Rows.TOKENS


@dataclass(frozen=True)
class Weight:
    """A parameter under transformers' name and shape. A tied one is the same Weight used twice."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False  # a matrix stored as inputs x outputs, as GPT-2's are
    stacked: bool = False  # a matrix for each expert or head, along a first axis
    fixed: bool = False  # a buffer in transformers: saved, but not trained
    taps: int = 0  # a Conv1d's [outputs, channels, taps], read as outputs x (taps x channels)

    @property
    def is_matrix(self) -> bool:
        return self.stacked or len(self.shape) == 2

    @property
    def outputs(self) -> int:
        """The output features; for a stacked weight, of all experts together."""
        each = self.shape[self.stacked + self.transposed]
        return self.shape[0] * each if self.stacked else each

    @property
    def inputs(self) -> int:
        return self.shape[-2 if self.transposed else -1]


@dataclass(frozen=True)
class KVCache:
    """One layer's keys and values, kept in pages."""

    name: str
    heads: int
    head_size: int
    window: int | None = None  # a query sees this many keys, its own included
    lifetime: Lifetime = "sequence"
    latent: int = 0  # if set, a value is this many leading columns of its key, and is not stored

    @property
    def value_size(self) -> int:
        return self.latent or self.head_size


@dataclass(frozen=True)
class RecurrentState:
    """One op's recurrent state, kept in float32 in a slot. Back ends choose the order in memory."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Op:
    """What a node computes. Most subclasses are in ops.py."""

    def init(self) -> dict[Weight, float]:
        """Constants for training from scratch. Other matrices start normal, and vectors at 0."""
        return {}

    def find(self, kind: type[T]) -> Iterator[T]:
        """The weights, caches or states that this op names, those of fused ops included."""
        for field in vars(self).values():
            for item in field if isinstance(field, tuple) else (field,):
                if isinstance(item, kind):
                    yield item
                elif isinstance(item, Op):
                    yield from item.find(kind)


@dataclass(frozen=True)
class Input(Op):
    """() -> the batch's input of this name, which has a row for each token."""

    name: str


@dataclass(frozen=True)
class Output(Op):
    """(x) -> nothing. The step returns the output rows of x under this name, in float32."""

    name: str


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    output: Value | None  # None for an op that only writes state or a named output
    scope: str = ""  # the dotted path of the module that it belongs to


@dataclass(frozen=True)
class Graph:
    """Nodes in the order that they run. An LM head, if there is one, is the last."""

    nodes: tuple[Node, ...]

    @classmethod
    def union(cls, graphs: Iterable["Graph"]) -> "Graph":
        """All the graphs' nodes, for finding the weights and state that they share. Never run."""
        return cls(tuple(node for graph in graphs for node in graph.nodes))

    @property
    def inputs(self) -> dict[str, Value]:
        return {n.op.name: n.output for n in self.nodes if isinstance(n.op, Input) and n.output}

    @property
    def outputs(self) -> dict[str, Value]:
        return {n.op.name: n.inputs[0] for n in self.nodes if isinstance(n.op, Output)}

    def find(self, kind: type[T]) -> list[T]:
        return list(dict.fromkeys(item for node in self.nodes for item in node.op.find(kind)))

    def cache_groups(self) -> list[list[KVCache]]:
        """KV caches by lifetime, then by sliding window, none first. Each has a page table."""
        groups: dict[tuple[int, int], list[KVCache]] = defaultdict(list)
        for cache in self.find(KVCache):
            groups[get_args(Lifetime).index(cache.lifetime), cache.window or 0].append(cache)
        return [groups[key] for key in sorted(groups)]

    def has_lifetime(self, lifetime: Lifetime) -> bool:
        return any(cache.lifetime == lifetime for cache in self.find(KVCache))

    def consumers(self) -> dict[Value, list[Node]]:
        found: dict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                found[value].append(node)
        return found

    def producers(self) -> dict[Value, Node]:
        return {node.output: node for node in self.nodes if node.output is not None}
