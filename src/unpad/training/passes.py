"""Lowers a graph to a list of calls, fusing nodes where that speeds up the backward pass."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import pairwise

from unpad.graph import Graph, Node, Weight, ops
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


def lower(graph: Graph) -> list[Call]:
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


def _call(node: Node) -> Call:
    call = Call(node.op, node.inputs, (node.output,), node.scope)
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
