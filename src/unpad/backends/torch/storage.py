"""Which of a rank's weights stay quantised, and the memory that its weights take."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

import torch

from unpad.backends.cpu.matrices import choose_formats
from unpad.backends.torch import packed
from unpad.checkpoint.dtypes import GROUPED
from unpad.checkpoint.tensors import ColumnOrder
from unpad.graph import Graph, Node, Weight, ops
from unpad.graph.ir import Op
from unpad.graph.sharding import WeightShard
from unpad.models import Model


class Packing(NamedTuple):
    """Matrices of one packing can be stored as one."""

    dtype: str
    columns: range  # of the whole weight
    orders: tuple[ColumnOrder, ...] = ()  # as in WeightSource


def matrices_of(op: Op) -> tuple[Weight, ...]:
    match op:
        case ops.Embed():
            return (op.table,)
        case ops.LMHead() | ops.HeadLinear():
            return (op.weight,)
        case ops.Experts():
            return op.matrices
    return op.weights if isinstance(op, ops.Projection) else ()


def with_gates_apart(model: Model) -> Model:
    """Gives experts two stacks for gate and up, where one could not keep both quantised."""
    sources = dict(model.weights)

    def split(node: Node) -> Node:
        if not isinstance(op := node.op, ops.Experts) or not model.weights[op.gate_up].halves:
            return node
        if op.gate_up_bias or op.clamp or op.interleaved:
            return node
        gate, up = model.weights[op.gate_up].halves
        sources.update({gate.weight: gate, up.weight: up})
        return replace(node, op=replace(op, gate_up=gate.weight, up=up.weight))

    graphs = {name: Graph(tuple(map(split, it.nodes))) for name, it in model.graphs.items()}
    return replace(model, graphs=graphs, weights=sources)


def reordered_weights(model: Model) -> set[Weight]:
    """Those whose columns are sorted by group. No range of their inputs is a range of blocks."""
    return {weight for weight, it in model.weights.items() if it.packed and it.packed.orders}


def choose_packings(
    model: Model, parts: Mapping[Weight, WeightShard], quant: str | None
) -> dict[Weight, Packing]:
    """For whole weights and for a rank's parts of them."""
    graph = Graph.union(model.graphs.values())
    formats = choose_formats(graph, model.weights, quant, "portable")
    # These are small, and multiplied in both directions by batched matmuls.
    by_head = {node.op.weight for node in graph.nodes if isinstance(node.op, ops.HeadLinear)}
    tables = {node.op.table for node in graph.nodes if isinstance(node.op, ops.Embed)}
    packings = {}
    for weight, part in {**{it: WeightShard(it) for it in formats}, **parts}.items():
        if part.whole not in formats or part.whole in by_head:
            continue
        first = 0 if part.columns is None else int(part.columns[0])
        packing = Packing(formats[part.whole], range(first, first + weight.inputs))
        if form := model.weights[part.whole].packed:
            is_rounded = packing.dtype == "q4_0" and GROUPED[form.dtype].bits == 8
            in_order_only = part.columns is not None or part.whole in tables
            if not (is_rounded or (form.orders and in_order_only)):
                packing = Packing(form.dtype, packing.columns, form.orders)
        if packing.dtype in packed.LAYOUTS:
            packings[weight] = packing
    return packings


def weight_bytes(graph: Graph, packings: Mapping[Weight, Packing], dtype: torch.dtype) -> int:
    """Matrices are packed or in the model's dtype, and all other weights are float32."""
    sizes: dict[Weight | str, int] = {}
    for node in graph.nodes:
        matrices = matrices_of(node.op)
        for weight in node.op.find(Weight):
            if packing := packings.get(weight):
                sizes[weight] = packed.packed_bytes(packing.dtype, weight.outputs, packing.columns)
                sizes[packing.dtype] = packed.codebook(packing.dtype).nbytes
                if weight.stacked or weight == matrices[0]:  # merged matrices share their order
                    sizes[weight] += len(packing.orders) * weight.inputs * torch.int32.itemsize
            else:
                sizes[weight] = prod(weight.shape) * (dtype.itemsize if weight in matrices else 4)
    return sum(sizes.values())


def reordering_row_bytes(
    graph: Graph, packings: Mapping[Weight, Packing], dtype: torch.dtype
) -> int:
    """For a copy of a row in a matrix's order, or a copy for each of its experts."""
    widths = (
        weight.inputs * (node.inputs[1].width // 2 if weight.stacked else 1)
        for node in graph.nodes
        for weight in matrices_of(node.op)
        if weight in packings and packings[weight].orders
    )
    return max(widths, default=0) * dtype.itemsize


def scratch_bytes(graph: Graph, packings: Mapping[Weight, Packing], dtype: torch.dtype) -> int:
    """For matmuls of packed matrices: once for eager steps, and once in the CUDA graphs' pool."""
    multiplied = (it.op for it in graph.nodes if isinstance(it.op, ops.Projection | ops.LMHead))
    merged = (weights for weights in map(matrices_of, multiplied) if weights[0] in packings)
    shapes = {(sum(it.outputs for it in weights), weights[0].inputs) for weights in merged}
    return 2 * max((packed.scratch_bytes(*shape, dtype) for shape in shapes), default=0)
