"""Lowers a graph to a list of calls, fusing nodes where that speeds up the backward pass."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import pairwise

from unpad.graph import Graph, Node, Value, Weight, ops
from unpad.graph.ir import Op


@dataclass(frozen=True)
class Call:
    """Like a node, but with any number of outputs. A KV cache's keys and values are values here."""

    op: Op
    inputs: tuple[Hashable, ...]
    outputs: tuple[Hashable, ...]
    scope: str


@dataclass(frozen=True)
class Split(Op):
    """(x) -> all its columns, in parts. Each Slice's backward would zero-fill a whole x."""

    widths: tuple[int, ...]


@dataclass(frozen=True)
class GatedNorm(Op):
    """(gate, x) -> the RMS norm of silu(gate) * x."""

    weight: Weight
    group: int
    eps: float


@dataclass(frozen=True)
class ExpandedAttention(Op):
    """(queries, each head's key and value, the heads' common rotary key) -> causal attention."""

    heads: int
    value_size: int
    scale: float
    dropout: float


def lower(graph: Graph) -> list[Call]:
    graph = _expand_latents(graph)
    calls = {node: _call(node) for node in graph.nodes}
    for value, readers in graph.consumers().items():
        slices = [node for node in readers if isinstance(node.op, ops.Slice)]
        if slices and (widths := _widths(slices, value.width)):
            outputs = tuple(node.output for node in slices)
            calls[slices[0]] = Call(Split(widths), (value,), outputs, slices[0].scope)
            for node in slices[1:]:
                del calls[node]
    _fuse_gates(graph, calls)
    routers = {node: node.op for node in graph.nodes if isinstance(node.op, ops.Route)}
    for node, op in routers.items():  # their losses are averaged
        calls[node] = replace(calls[node], op=replace(op, balance=op.balance / len(routers)))
    return list(calls.values())


def _expand_latents(graph: Graph) -> Graph:
    """Applies `kv_b_proj` to the latent, in place of the queries and the result.

    With no cache to keep small, that is cheaper: a query and a key meet in 320 multiplications for
    DeepSeek-V3 and 512 for GLM-4.7-Flash, against 1,088.
    """
    producers, consumers = graph.producers(), graph.consumers()
    writes = {node.op.cache: node for node in graph.nodes if isinstance(node.op, ops.WriteCache)}
    replaced: dict[Node, tuple[Node, ...]] = {}
    for node in graph.nodes:
        if not (isinstance(attend := node.op, ops.Attend) and attend.cache.latent and node.output):
            continue
        before, (after,) = producers[node.inputs[0]], consumers[node.output]
        if not isinstance(op := after.op, ops.HeadLinear) or op.weight.stacked:
            continue
        write = writes[attend.cache]
        keys, values = (producers[value] for value in write.inputs)
        (latent, rotary_key), both = keys.inputs, Value(op.weight.outputs)
        expanded = ExpandedAttention(op.heads, op.outputs, attend.scale, attend.dropout)
        replaced |= dict.fromkeys((keys, values, write, before, node), ())
        replaced[after] = (
            Node(ops.Linear(op.weight), (latent,), both, node.scope),
            Node(expanded, (*before.inputs, both, rotary_key), after.output, node.scope),
        )
    return Graph(tuple(new for node in graph.nodes for new in replaced.get(node, (node,))))


def _scope(node: Node) -> str:
    """An op whose weights belong to a child module runs there, so that they keep their names."""
    modules = {weight.name.rpartition(".")[0] for weight in node.op.find(Weight)}
    module = modules.pop() if len(modules) == 1 else node.scope
    return module if module.startswith(f"{node.scope}.") or not node.scope else node.scope


def _call(node: Node) -> Call:
    call = Call(node.op, node.inputs, (node.output,), _scope(node))
    match node.op:
        case ops.WriteCache(cache):
            return replace(call, outputs=((cache, "keys"), (cache, "values")))
        case ops.Attend(cache):
            return replace(call, inputs=(*node.inputs, (cache, "keys"), (cache, "values")))
        case ops.StoreHidden(cache):
            return replace(call, outputs=(cache,))
        case ops.LoadHidden(cache):
            return replace(call, inputs=(cache,))
        case ops.LMHead():
            return replace(call, outputs=())
    return call


def _widths(slices: list[Node], width: int) -> tuple[int, ...] | None:
    """The slices' widths, if they are in one scope and cover the value from left to right."""
    spans = [(node.op.start, node.op.stop) for node in slices if isinstance(node.op, ops.Slice)]
    edges = [start for start, _ in spans] + [width]
    if edges[0] or spans != list(pairwise(edges)) or len({node.scope for node in slices}) > 1:
        return None
    return tuple(stop - start for start, stop in spans)


def _fuse_gates(graph: Graph, calls: dict[Node, Call]) -> None:
    """Fuses a SiLU gate into the Mamba scan before it, or into the RMS norm after it."""
    producers, consumers = graph.producers(), graph.consumers()
    for node in graph.nodes:
        if node.op != ops.Gate("silu") or node.output is None:
            continue
        gate, x = node.inputs
        if gate.width != x.width:
            continue
        source, readers = producers[x], consumers[node.output]
        if isinstance(source.op, ops.SelectiveScan) and len(consumers[x]) == 1:
            calls[node] = Call(source.op, (*source.inputs, gate), (node.output,), source.scope)
            del calls[source]
        elif len(readers) == 1 and isinstance(norm := readers[0].op, ops.Norm):
            plain = not (norm.centred or norm.bias or norm.offset)
            if plain and norm.weight and norm.weight.shape == (x.width,):
                fused = GatedNorm(norm.weight, norm.group, norm.eps)
                calls[readers[0]] = replace(calls[readers[0]], op=fused, inputs=(gate, x))
                del calls[node]
