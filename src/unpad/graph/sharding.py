"""Tensor parallelism: one rank's graph, sharded from the whole one. Models know nothing of it.

As in Megatron-LM, a linear layer on a replicated value is column-parallel, and the next one is
row-parallel and followed by an all-reduce. Going backwards from that second layer, each op works
out which columns of its inputs this rank needs. So a KV head is held by every rank that has one of
its query heads. By default an op is replicated: every rank computes all of it from whole inputs.
"""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from unpad.errors import OptionError
from unpad.graph import ops
from unpad.graph.ir import Graph, KVCache, Node, Op, RecurrentState, Value, Weight
from unpad.graph.passes import drop_dropout

Index = NDArray[np.int64]  # ascending

_SPLIT_BY_FIRST_INPUT = (
    *(ops.Norm, ops.Slice, ops.SliceHeads, ops.Rope, ops.Attend, ops.Scale, ops.Activation),
    *(ops.HeadLinear, ops.CausalConv, ops.SelectiveScan, ops.Mamba2Scan, ops.GatedDeltaRule),
    ops.Clamp,
)


@dataclass(frozen=True)
class AllReduce(Op):
    """(x) -> the sum of every rank's x."""


@dataclass(frozen=True)
class AllGather(Op):
    """(x) -> every rank's x side by side. Each has its `vocabulary_share` of the columns."""

    width: int


@dataclass(frozen=True)
class ShardedEmbed(ops.Embed):
    """() -> as Embed, for a table that starts at id `first`; zeros for the ids that it lacks."""

    first: int = 0


@dataclass(frozen=True, eq=False)
class WeightShard:
    """Selected outputs and inputs of a matrix, or indices on another weight's first two axes."""

    whole: Weight
    rows: Index | None = None
    columns: Index | None = None


@dataclass(frozen=True)
class Shard:
    """One rank's graph, whose LM head computes only the logits of its `vocabulary_share`."""

    graph: Graph
    parts: Mapping[Weight, WeightShard]


def vocabulary_share(size: int, rank: int, ranks: int) -> range:
    return range(size * rank // ranks, size * (rank + 1) // ranks)


def shard(graph: Graph, rank: int, ranks: int, whole_rows: Container[Weight] = ()) -> Shard:
    """A linear layer in `whole_rows` is never row-parallel: it gathers its input and its output."""
    if ranks == 1:
        return Shard(graph, {})
    graph = drop_dropout(graph)
    sharder = _Sharder(graph, rank, ranks, whole_rows)
    if indivisible := sharder.indivisible(ranks):
        fitting = [
            str(count) for count in range(1, 65) if count == 1 or not sharder.indivisible(count)
        ]
        raise OptionError(
            f"tensor_parallel={ranks} does not divide {indivisible}; use {' or '.join(fitting)}"
        )
    return sharder.result()


def _heads_of(columns: Index, size: int) -> Index:
    """The heads or groups of this size that these columns belong to."""
    return np.unique(columns // size)


def _columns(units: Index, size: int) -> Index:
    return (units[:, None] * size + np.arange(size)).ravel()


def _normed_latents(graph: Graph) -> set[Value | None]:
    """A projection's whole output, normed, that only projections read: DeepSeek's query latent.

    Every rank has all of it, so those projections can be column-parallel.
    """
    producers, consumers = graph.producers(), graph.consumers()
    return {
        node.output
        for node in graph.nodes
        if isinstance(node.op, ops.Norm) and node.output and node.op.group == node.output.width
        if all(
            isinstance(it.op, ops.Linear)
            for it in (producers[node.inputs[0]], *consumers[node.output])
        )
    }


class _Sharder:
    def __init__(self, graph: Graph, rank: int, ranks: int, whole_rows: Container[Weight]) -> None:
        self._graph, self._rank, self._ranks, self._whole_rows = graph, rank, ranks, whole_rows
        self._parts: dict[Weight, WeightShard] = {}
        self._cache_heads: dict[KVCache, Index] = {}
        self._split: set[Value | None] = set()
        latents = _normed_latents(graph)
        for node in graph.nodes:
            inputs = [value in self._split for value in node.inputs]
            if node.output not in latents and (
                (isinstance(node.op, ops.Linear) and not inputs[0])
                or (isinstance(node.op, ops.Gate | ops.Add) and all(inputs))
                or isinstance(node.op, ops.Concat)  # makes the next linear layer row-parallel
                or (isinstance(node.op, _SPLIT_BY_FIRST_INPUT) and inputs[0])
            ):
                self._split.add(node.output)

    def indivisible(self, ranks: int) -> str | None:
        """Describes the first size that this many ranks cannot divide, if there is one."""
        for node in self._graph.nodes:
            sizes: list[tuple[str, int]] = []
            kv_heads = 1  # key heads or groups, which may be split or replicated
            match op := node.op:
                case ops.Attend():
                    sizes = [("attention heads", node.inputs[0].width // op.cache.head_size)]
                    kv_heads = op.cache.heads
                case ops.Mamba2Scan():
                    sizes, kv_heads = [("scan heads", op.state.shape[0])], op.groups
                case ops.GatedDeltaRule():
                    sizes = [("linear-attention heads", op.state.shape[0])]
                    kv_heads = node.inputs[0].width // op.state.shape[1]
                case ops.Experts():
                    sizes = [("columns in each expert", op.down.inputs)]
                case ops.Linear() if node.inputs[0] in self._split:
                    sizes = [(f"inputs of {node.scope}", op.weight.inputs)]
                case ops.LMHead() if op.weight.outputs < ranks:
                    sizes = [("tokens", op.weight.outputs)]
            if kv_heads % ranks and ranks % kv_heads:
                sizes.append(("key heads", kv_heads))
            for what, count in sizes:
                if count % ranks:
                    return f"the model's {count} {what}"
        return None

    def result(self) -> Shard:
        wanted: dict[Value | None, list[Index]] = defaultdict(list)
        plans = []
        for node in reversed(self._graph.nodes):
            requested = wanted[node.output] or [np.arange(node.output.width if node.output else 0)]
            op, held, needs = self._plan(node, np.unique(np.concatenate(requested)))
            plans.append((node, op, held, needs))
            for value, need in zip(node.inputs, needs, strict=True):
                wanted[value].append(need)

        nodes: list[Node] = []
        sharded: dict[Value | None, tuple[Value, Index]] = {}
        for node, op, held, needs in reversed(plans):
            inputs = tuple(
                _take(*sharded[value], need, node.scope, nodes)
                for value, need in zip(node.inputs, needs, strict=True)
            )
            if op is None:
                sharded[node.output] = inputs[0], held
                continue
            output = node.output and Value(len(held))
            if output and self._gathers(node):
                nodes += _between_gathers(node, op, inputs[0], output)
                sharded[node.output] = output, held
                continue
            nodes.append(Node(op, inputs, output, node.scope))
            if output and self._needs_all_reduce(node):
                nodes.append(Node(AllReduce(), (output,), Value(output.width), node.scope))
            if last := nodes[-1].output:
                sharded[node.output] = last, held
        return Shard(Graph(tuple(nodes)), self._parts)

    def _needs_all_reduce(self, node: Node) -> bool:
        match op := node.op:
            case ops.Linear():
                return node.inputs[0] in self._split
            case ops.Embed():
                return op.index == "tokens"
        return isinstance(op, ops.Experts)

    def _gathers(self, node: Node) -> bool:
        op = node.op
        in_whole_rows = isinstance(op, ops.Linear) and op.weight in self._whole_rows
        return in_whole_rows and node.inputs[0] in self._split

    def _share(self, count: int) -> Index:
        return np.array(vocabulary_share(count, self._rank, self._ranks))

    def _plan(self, node: Node, wanted: Index) -> tuple[Op | None, Index, list[Index]]:
        """The rank's op (None for identity), its output columns, and each input's columns."""
        everything = np.arange(node.output.width if node.output else 0)
        whole = [np.arange(value.width) for value in node.inputs]
        match op := node.op:
            case ops.Embed() if op.index == "tokens":
                ids = self._share(op.table.outputs)
                return ShardedEmbed(self._matrix(op.table, ids), first=int(ids[0])), everything, []
            case ops.LMHead():
                ids = self._share(op.weight.outputs)
                return replace(op, weight=self._matrix(op.weight, ids)), ids, whole
            case ops.Linear() if self._gathers(node):
                rows, inputs = self._share(op.weight.outputs), self._share(op.weight.inputs)
                bias = op.bias and self._vector(op.bias, rows)
                return ops.Linear(self._matrix(op.weight, rows), bias), everything, [inputs]
            case ops.Linear() if self._needs_all_reduce(node):
                inputs = self._share(op.weight.inputs)
                bias = None if self._rank else op.bias
                return ops.Linear(self._matrix(op.weight, None, inputs), bias), everything, [inputs]
            case ops.Linear():
                bias = op.bias and self._vector(op.bias, wanted)
                return ops.Linear(self._matrix(op.weight, wanted), bias), wanted, whole
            case ops.HeadLinear():
                return self._head_linear(op, wanted, len(everything), len(whole[0]))
            case ops.Experts():
                return self._experts(op), everything, whole
            case ops.Concat() if wanted[0] < len(whole[0]) <= wanted[-1]:
                edge = len(whole[0])
                return op, wanted, [wanted[wanted < edge], wanted[wanted >= edge] - edge]
            case ops.Activation() | ops.Gate() | ops.Add() | ops.Scale() | ops.Clamp():
                return op, wanted, [wanted if len(all_) > 1 else all_ for all_ in whole]
            case ops.Slice():
                return None, wanted, [wanted + op.start]
            case ops.SliceHeads():
                heads = _heads_of(wanted, op.stop - op.start)
                return op, _columns(heads, op.stop - op.start), [_columns(heads, op.head_size)]
            case ops.Rope():
                held = _columns(_heads_of(wanted, op.head_size), op.head_size)
                return op, held, [held, whole[1]]
            case ops.Norm():
                held = _columns(_heads_of(wanted, op.group), op.group)
                weight, bias = (
                    self._vector(w, held) if w and w.shape[0] > op.group else w
                    for w in (op.weight, op.bias)
                )
                return replace(op, weight=weight, bias=bias), held, [held]
            case ops.Attend():
                return self._attend(op, wanted, len(everything))
            case ops.WriteCache():
                heads = self._cache_heads.get(op.cache, np.arange(op.cache.heads))
                needs = [
                    _columns(heads, size) for size in (op.cache.head_size, op.cache.value_size)
                ]
                return ops.WriteCache(replace(op.cache, heads=len(heads))), everything, needs
            case ops.CausalConv():
                state = RecurrentState(op.state.name, (op.state.shape[0], len(wanted)))
                bias = op.bias and self._vector(op.bias, wanted)
                conv = replace(op, weight=self._vector(op.weight, wanted), bias=bias, state=state)
                return conv, wanted, [wanted]
            case ops.SelectiveScan():
                a_log, skip = (self._vector(w, wanted) for w in (op.a_log, op.skip))
                state = RecurrentState(op.state.name, a_log.shape)
                scan = ops.SelectiveScan(a_log, skip, state)
                return scan, wanted, [wanted, wanted, *whole[2:]]
            case ops.Mamba2Scan():
                return self._mamba2_scan(op, wanted)
            case ops.GatedDeltaRule():
                return self._gated_delta_rule(op, wanted, len(whole[0]))
        return op, everything, whole

    def _attend(self, op: ops.Attend, wanted: Index, width: int) -> tuple[Op, Index, list[Index]]:
        size = op.cache.value_size
        heads = _heads_of(wanted, size)
        kv_heads = _heads_of(heads, width // size // op.cache.heads)
        assert np.array_equal(self._cache_heads.setdefault(op.cache, kv_heads), kv_heads)
        slopes = tuple(op.alibi_slopes[head] for head in heads) if op.alibi_slopes else ()
        cache = replace(op.cache, heads=len(kv_heads))
        sinks = op.sinks and self._vector(op.sinks, heads)
        attend = replace(op, cache=cache, alibi_slopes=slopes, sinks=sinks)
        return attend, _columns(heads, size), [_columns(heads, op.cache.head_size)]

    def _head_linear(
        self, op: ops.HeadLinear, wanted: Index, outputs: int, inputs: int
    ) -> tuple[Op, Index, list[Index]]:
        heads = _heads_of(wanted, outputs // op.heads)
        weight = self._matrix(op.weight, _columns(heads, op.weight.outputs // op.heads))
        held, needed = (_columns(heads, width // op.heads) for width in (outputs, inputs))
        return replace(op, weight=weight, heads=len(heads)), held, [needed]

    def _mamba2_scan(self, op: ops.Mamba2Scan, wanted: Index) -> tuple[Op, Index, list[Index]]:
        count, head_size, size = op.state.shape
        heads = _heads_of(wanted, head_size)
        groups = _heads_of(heads, count // op.groups)
        a_log, skip, dt_bias = (self._vector(w, heads) for w in (op.a_log, op.skip, op.dt_bias))
        state = RecurrentState(op.state.name, (len(heads), head_size, size))
        held, bc = _columns(heads, head_size), _columns(groups, size)
        scan = ops.Mamba2Scan(a_log, skip, dt_bias, op.dt_limits, len(groups), state)
        return scan, held, [held, heads, bc, bc]

    def _gated_delta_rule(
        self, op: ops.GatedDeltaRule, wanted: Index, key_width: int
    ) -> tuple[Op, Index, list[Index]]:
        count, key_size, size = op.state.shape
        heads, key_heads = _heads_of(wanted, size), key_width // key_size
        kv_heads = (
            np.unique(heads % key_heads) if op.tiled else _heads_of(heads, count // key_heads)
        )
        if op.tiled and not np.array_equal(np.resize(kv_heads, len(heads)), heads % key_heads):
            heads, kv_heads = np.arange(count), np.arange(key_heads)
        a_log, dt_bias = (self._vector(w, heads) for w in (op.a_log, op.dt_bias))
        state = RecurrentState(op.state.name, (len(heads), key_size, size))
        held, keys = _columns(heads, size), _columns(kv_heads, key_size)
        scan = replace(op, a_log=a_log, dt_bias=dt_bias, state=state)
        return scan, held, [keys, keys, held, heads, heads]

    def _experts(self, op: ops.Experts) -> Op:
        own = ours = self._share(op.hidden)  # the rows of one expert's gate_up, and down's columns
        if joined := op.gated and not op.up:
            own = _columns(ours, 2) if op.interleaved else np.append(ours, op.hidden + ours)
        rows = (np.arange(op.count)[:, None] * (op.hidden << joined) + own).ravel()
        gate_up = Weight(op.gate_up.name, (op.count, len(own), op.width), stacked=True)
        down = Weight(op.down.name, (op.count, op.width, len(ours)), stacked=True)
        self._parts[gate_up] = WeightShard(op.gate_up, rows)
        self._parts[down] = WeightShard(op.down, None, ours)
        if whole := op.up:
            op = replace(op, up=(up := replace(gate_up, name=whole.name)))
            self._parts[up] = WeightShard(whole, rows)
        if whole := op.gate_up_bias:
            op = replace(op, gate_up_bias=(bias := replace(whole, shape=(op.count, len(own)))))
            self._parts[bias] = WeightShard(whole, None, own)
        down_bias = None if self._rank else op.down_bias
        return replace(op, gate_up=gate_up, down=down, down_bias=down_bias)

    def _matrix(self, whole: Weight, rows: Index | None, columns: Index | None = None) -> Weight:
        outputs = whole.outputs if rows is None else len(rows)
        weight = Weight(whole.name, (outputs, whole.inputs if columns is None else len(columns)))
        self._parts[weight] = WeightShard(whole, rows, columns)
        return weight

    def _vector(self, whole: Weight, rows: Index) -> Weight:
        weight = replace(whole, shape=(len(rows), *whole.shape[1:]))
        self._parts[weight] = WeightShard(whole, rows)
        return weight


def _between_gathers(whole: Node, op: Op, x: Value, output: Value) -> list[Node]:
    """`op` takes all of the whole node's input, and computes a share of its output."""
    assert isinstance(op, ops.Linear)
    gathered, share = Value(op.weight.inputs), Value(op.weight.outputs)
    return [
        Node(AllGather(gathered.width), (x,), gathered, whole.scope),
        Node(op, (gathered,), share, whole.scope),
        Node(AllGather(output.width), (share,), output, whole.scope),
    ]


def _take(value: Value, held: Index, wanted: Index, scope: str, nodes: list[Node]) -> Value:
    """Slices the wanted columns out of a value, which holds the columns `held`."""
    if len(wanted) == len(held):
        return value
    start, last = np.searchsorted(held, wanted[[0, -1]]).tolist()
    if last + 1 - start != len(wanted):
        raise OptionError(f"{scope} cannot be split between ranks; use tensor_parallel=1")
    taken = Value(len(wanted))
    nodes.append(Node(ops.Slice(start, last + 1), (value,), taken, scope))
    return taken
