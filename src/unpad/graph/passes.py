"""Optimisation passes for inference, which every back end shares."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from unpad.graph import ops
from unpad.graph.ir import Graph, Node, Op, Rows, Value, Weight

# Matrices with equal keys can be stored as one.
MergeKey = Callable[[Weight], Hashable]


def optimise(graphs: Mapping[str, Graph], merge_key: MergeKey) -> dict[str, Graph]:
    """Runs every pass on each of a model's graphs."""
    graphs = {name: select_rows(drop_unused(drop_dropout(it))) for name, it in graphs.items()}
    # Merge only matrices that the same graphs use, or a shared one would be stored twice.
    used = [set(graph.find(Weight)) for graph in graphs.values()] if len(graphs) > 1 else []

    def key(weight: Weight) -> Hashable:
        return merge_key(weight), *(weight in weights for weights in used)

    return {
        name: fuse_norms(fuse_epilogues(merge_linears(fuse_rope(graph), key)))
        for name, graph in graphs.items()
    }


def drop_unused(graph: Graph) -> Graph:
    """Removes the nodes that affect no output, logits or state."""
    needed = _needed_by(
        graph, lambda op: isinstance(op, ops.Output | ops.LMHead) or ops.writes_state(op)
    )
    return Graph(tuple(node for node in graph.nodes if node in needed))


def drop_dropout(graph: Graph) -> Graph:
    same: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        inputs = tuple(same.get(value, value) for value in node.inputs)
        if isinstance(node.op, ops.Dropout) and node.output:
            same[node.output] = inputs[0]
        else:
            nodes.append(replace(node, inputs=inputs))
    return Graph(tuple(nodes))


def select_rows(graph: Graph) -> Graph:
    """Runs a node on the output rows alone, unless other tokens depend on it through state.

    In a transformer that is all of the last block but its keys and values.
    """
    on_all_rows = _needed_by(graph, ops.writes_state)
    narrowed: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        if node in on_all_rows:
            nodes.append(node)
            continue
        for value in node.inputs:
            if value not in narrowed:
                narrowed[value] = Value(value.width, Rows.OUTPUTS)
                nodes.append(Node(ops.SelectRows(), (value,), narrowed[value], node.scope))
        if node.output:
            narrowed[node.output] = Value(node.output.width, Rows.OUTPUTS)
        inputs = tuple(narrowed[value] for value in node.inputs)
        nodes.append(replace(node, inputs=inputs, output=node.output and narrowed[node.output]))
    return Graph(tuple(nodes))


def fuse_rope(graph: Graph) -> Graph:
    """Rotates keys as they are written and queries as they are read."""
    edit = _Edit(graph)
    for node in graph.nodes:
        if isinstance(node.op, ops.WriteCache | ops.Attend):
            rope = edit.fusable_producer(node.inputs[0])
            if rope and rope.op == ops.Rope(node.op.cache.head_size) and not node.op.cache.latent:
                x, angles = rope.inputs
                edit.replace(rope)
                edit.replace(node, replace(node, inputs=(x, *node.inputs[1:], angles)))
    return edit.result()


def merge_linears(graph: Graph, merge_key: MergeKey) -> Graph:
    """Turns the linear maps of one input into one projection, gated where they feed a gate."""
    edit = _Edit(graph)
    siblings: dict[Hashable, list[tuple[Node, ops.Linear]]] = defaultdict(list)
    # Every decoder layer projects the encoder's output. As one, they would need a huge buffer.
    source_layer = 0
    for node in graph.nodes:
        if isinstance(node.op, ops.Linear):
            key = node.inputs[0], merge_key(node.op.weight), source_layer
            siblings[key].append((node, node.op))
        source_layer += isinstance(node.op, ops.WriteCache) and node.op.cache.lifetime == "source"

    for members in siblings.values():
        linears = dict(members)
        first, *others = linears
        for node in others:
            edit.replace(node)
        gate = edit.consumers[first.output][0] if first.output in edit.consumers else first
        sources = [edit.fusable_producer(value) for value in gate.inputs]
        paired = len({linear.weight.outputs for linear in linears.values()}) == 1
        if isinstance(gate.op, ops.Gate) and others and paired and set(sources) == set(linears):
            pair = tuple(linears[source] for source in sources if source)
            op = ops.Projection(pair, function=gate.op.function)
            edit.replace(first, replace(first, op=op, output=gate.output))
            edit.replace(gate)
        elif others:
            width = sum(linear.weight.outputs for linear in linears.values())
            joined = Value(width, first.inputs[0].rows)
            nodes = [replace(first, op=ops.Projection(tuple(linears.values())), output=joined)]
            start = 0
            for node, linear in members:
                columns = ops.Slice(start, start + linear.weight.outputs)
                nodes.append(replace(node, op=columns, inputs=(joined,)))
                start = columns.stop
            edit.replace(first, *nodes)
        else:
            edit.replace(first, replace(first, op=ops.Projection((linears[first],))))
    return edit.result()


def fuse_epilogues(graph: Graph) -> Graph:
    """Lets a projection apply the activation, or add the residual, that follows it."""
    edit = _Edit(graph)
    for node in graph.nodes:
        if not isinstance(node.op, ops.Activation | ops.Add):
            continue
        source = edit.fusable_producer(node.inputs[-1])
        if not source or not isinstance(source.op, ops.Projection) or len(source.op.linears) > 1:
            continue
        if isinstance(node.op, ops.Activation):
            op, inputs = replace(source.op, function=node.op.function), source.inputs
        else:
            op, inputs = source.op, (*source.inputs, node.inputs[0])
        edit.replace(source)
        edit.replace(node, Node(op, inputs, node.output, source.scope))
    return edit.result()


def fuse_norms(graph: Graph) -> Graph:
    """Lets a projection norm its own input, so that the normed rows are never stored."""
    edit = _Edit(graph)
    for node in graph.nodes:
        if isinstance(node.op, ops.Projection):
            source = edit.fusable_producer(node.inputs[0])
            if source and isinstance(source.op, ops.Norm):
                op, inputs = replace(node.op, norm=source.op), (*source.inputs, *node.inputs[1:])
                edit.replace(source)
                edit.replace(node, replace(node, op=op, inputs=inputs))
    return edit.result()


def fuse_full_attention(graph: Graph, max_head_size: int) -> Graph:
    """For a back end with such a kernel: lets plain attention read a step's keys where they are."""
    edit = _Edit(graph)
    for node in graph.nodes:
        if isinstance(op := node.op, ops.WriteCache):
            write = node
        elif isinstance(op, ops.Attend) and op.cache.lifetime == "step":
            size = op.cache.head_size
            plain = not (op.bias or op.alibi_slopes or op.sinks) and size <= max_head_size
            if plain and node.inputs[0].width == op.cache.heads * size:
                ropes: list[Node] = []
                queries = _rotated(node.inputs[0], node.inputs[1:], size, ropes)
                keys = _rotated(write.inputs[0], write.inputs[2:], size, ropes)
                fused = replace(node, op=ops.FullAttention(size, op.scale))
                edit.replace(write)
                edit.replace(node, *ropes, replace(fused, inputs=(queries, keys, write.inputs[1])))
    return edit.result()


def _rotated(x: Value, angles: tuple[Value, ...], head_size: int, nodes: list[Node]) -> Value:
    """Undoes `fuse_rope` for one input, if it has angles, by adding to `nodes`."""
    if not angles:
        return x
    rotated = Value(x.width, x.rows)
    nodes.append(Node(ops.Rope(head_size), (x, *angles), rotated, ""))
    return rotated


def _needed_by(graph: Graph, is_root: Callable[[Op], bool]) -> set[Node]:
    """The root nodes, and all that they depend on."""
    nodes: set[Node] = set()
    values: set[Value] = set()
    for node in reversed(graph.nodes):
        if is_root(node.op) or node.output in values:
            nodes.add(node)
            values.update(node.inputs)
    return nodes


class _Edit:
    """Replacements for some of a graph's nodes, applied together."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._producers = graph.producers()
        self._replacements: dict[Node, tuple[Node, ...]] = {}
        self.consumers = graph.consumers()

    def fusable_producer(self, value: Value) -> Node | None:
        """The node that produces a value, if only one node consumes it."""
        return self._producers[value] if len(self.consumers[value]) == 1 else None

    def replace(self, node: Node, *replacements: Node) -> None:
        self._replacements[node] = replacements

    def result(self) -> Graph:
        nodes = (self._replacements.get(node, (node,)) for node in self._graph.nodes)
        return Graph(tuple(node for group in nodes for node in group))
