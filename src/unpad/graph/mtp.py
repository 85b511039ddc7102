"""Joins a model's graph to that of its multi-token-prediction (MTP) head.

At position p the head takes token p and the model's hidden row p - 1, and predicts token p + 1
without the model. So what it stores at p depends on no later token, and is forked, cached and cut
back like the model's own keys and values.

The head's own graph drafts: it keeps its result where the model would have kept the hidden row, for
the next drafted token to read. The step that verifies the draft overwrites all of that.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import prod

from unpad.graph import ops, passes
from unpad.graph.ir import Graph, Node, Value, Weight


def joint(graph: Graph, mtp: Graph) -> Graph:
    """The model, then all of the head on the model's hidden rows: both predictions of each row."""
    keep = next(node for node in mtp.nodes if isinstance(node.op, ops.StoreHidden))
    rest = (node for node in mtp.nodes if node is not keep)
    return Graph((*graph.nodes, replace(keep, inputs=graph.nodes[-1].inputs), *rest))


def optimise(
    graph: Graph, mtp: Graph | None, merge_key: passes.MergeKey
) -> tuple[Graph, Graph | None]:
    """For inference: the graph of every step, and the one that drafts."""
    if mtp is None:
        return passes.optimise(graph, merge_key), None
    graph = _feeding(graph, mtp)
    # Matrices that both graphs use must be merged alike in both, or they would be held twice.
    fed = set(graph.find(Weight))
    drafting = passes.optimise(mtp, lambda weight: (merge_key(weight), weight in fed))
    return passes.optimise(graph, merge_key), drafting


def relative_cost(graphs: Mapping[str, Graph]) -> float:
    """Of a drafted token against one of the model's, by the weights that each reads."""
    return _weights_read(graphs["mtp"]) / _weights_read(graphs["main"])


def _weights_read(graph: Graph) -> float:
    total = 0.0
    for node in graph.nodes:
        match op := node.op:
            case ops.Linear() | ops.LMHead():
                total += prod(op.weight.shape)
            case ops.Experts():
                total += node.inputs[1].width // 2 * 3 * prod(op.down.shape[1:])
    return total


def _feeding(graph: Graph, mtp: Graph) -> Graph:
    """The model, and only as much of the head as keeps its pages up to date."""
    needed: set[Value] = set()
    kept: list[Node] = []
    for node in reversed(joint(graph, mtp).nodes[len(graph.nodes) :]):
        if node.output is None or node.output in needed:
            needed.update(node.inputs)
            kept.insert(0, node)
    # Back ends give each value one place, so the graph that drafts cannot share any.
    own = {node.output: replace(node.output) for node in kept if node.output}
    copies = (
        replace(
            node,
            inputs=tuple(own.get(value, value) for value in node.inputs),
            output=node.output and own[node.output],
        )
        for node in kept
    )
    return Graph((*graph.nodes[:-1], *copies, graph.nodes[-1]))
