"""Joins a model's graph to that of its multi-token-prediction (MTP) head.

At position p the head takes token p and the model's hidden row p - 1, and predicts token p + 1
without the model. So what it stores at p depends on no later token, and is forked, cached and cut
back like the model's own keys and values.

The head's own graph drafts: it keeps its result where the model would have kept the hidden row, for
the next drafted token to read. The step that verifies the draft overwrites all of that.
"""

from dataclasses import replace

from unpad.graph import ops
from unpad.graph.structure import Graph, Node, Value


def joint(graph: Graph, mtp: Graph) -> Graph:
    """The model, then all of the head on the model's hidden rows: both predictions of each row."""
    keep = next(node for node in mtp.nodes if isinstance(node.op, ops.KeepRows))
    rest = (node for node in mtp.nodes if node is not keep)
    return Graph((*graph.nodes, replace(keep, inputs=graph.nodes[-1].inputs), *rest))


def feeding(graph: Graph, mtp: Graph | None) -> Graph:
    """The model, and only as much of the head as keeps its pages up to date."""
    if mtp is None:
        return graph
    needed: set[Value] = set()
    kept: list[Node] = []
    for node in reversed(joint(graph, mtp).nodes[len(graph.nodes) :]):
        if node.output is None or node.output in needed:
            needed.update(node.inputs)
            kept.append(node)
    return Graph((*graph.nodes[:-1], *reversed(kept), graph.nodes[-1]))
