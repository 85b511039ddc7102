"""Adds the ops that read images to a language model's graph. Without images they change nothing."""

from collections.abc import Callable
from dataclasses import replace

from unpad.graph import Graph, Node, Value, ops


def with_features(graph: Graph, deep_layers: int = 0) -> Graph:
    """Slot 0 replaces the embeddings, once scaled. Slot n is added to the output of layer n - 1."""
    embedding = graph.nodes[isinstance(graph.nodes[1].op, ops.Scale)]
    last = {node.scope: node for node in graph.nodes}
    after = {embedding: ops.ImageFeatures()}
    for layer in range(deep_layers):
        if end := last.get(f"model.layers.{layer}"):
            after[end] = ops.ImageFeatures(layer + 1, add=True)
    nodes: list[Node] = []
    for node in graph.nodes:
        if node in after and node.output:
            plain = Value(node.output.width)
            nodes += replace(node, output=plain), replace(node, op=after[node], inputs=(plain,))
        else:
            nodes.append(node)
    return Graph(tuple(nodes))


def with_rotary_axes(graph: Graph, axis: Callable[[int], int]) -> Graph:
    """M-RoPE: `axis` gives the position that each frequency takes."""

    def changed(node: Node) -> Node:
        if not isinstance(op := node.op, ops.RotaryAngles):
            return node
        return replace(node, op=replace(op, axes=tuple(map(axis, range(len(op.frequencies))))))

    return Graph(tuple(map(changed, graph.nodes)))


def with_full_attention(graph: Graph, wanted: Callable[[int], bool]) -> Graph:
    """Lets an image's rows see each other, in the `wanted` layers."""

    def changed(node: Node) -> Node:
        if isinstance(op := node.op, ops.Attend) and wanted(int(node.scope.split(".")[2])):
            return replace(node, op=replace(op, within_images=True))
        return node

    return Graph(tuple(map(changed, graph.nodes)))
