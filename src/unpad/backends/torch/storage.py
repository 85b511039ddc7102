"""Which of a rank's weights stay quantised, and the memory that its weights take."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

import torch

from unpad.backends.cpu.matrices import choose_formats
from unpad.backends.torch import packed
from unpad.graph import Graph, Weight, ops
from unpad.graph.ir import Op
from unpad.graph.sharding import WeightShard
from unpad.models import Model


class Packing(NamedTuple):
    """Matrices of one packing can be stored as one."""

    dtype: str
    columns: range  # of the whole weight


def matrices_of(op: Op) -> tuple[Weight, ...]:
    match op:
        case ops.Embed():
            return (op.table,)
        case ops.LMHead() | ops.HeadLinear():
            return (op.weight,)
        case ops.Experts():
            return op.gate_up, op.down
    return op.weights if isinstance(op, ops.Projection) else ()


def choose_packings(
    model: Model, parts: Mapping[Weight, WeightShard], quant: str | None
) -> dict[Weight, Packing]:
    """The native back end's block types, for whole weights and for a rank's parts of them."""
    graph = Graph.union(model.graphs.values())
    formats = choose_formats(graph, model.weights, quant, "portable")
    # These are small, and multiplied in both directions by batched matmuls.
    by_head = {node.op.weight for node in graph.nodes if isinstance(node.op, ops.HeadLinear)}
    packings = {}
    for weight, part in {**{it: WeightShard(it) for it in formats}, **parts}.items():
        if formats.get(part.whole) in packed.LAYOUTS and part.whole not in by_head:
            first = 0 if part.columns is None else int(part.columns[0])
            packings[weight] = Packing(formats[part.whole], range(first, first + weight.inputs))
    return packings


def weight_bytes(graph: Graph, packings: Mapping[Weight, Packing], dtype: torch.dtype) -> int:
    """Matrices are packed or in the model's dtype, and all other weights are float32."""
    sizes: dict[Weight | str, int] = {}
    for node in graph.nodes:
        for weight in node.op.find(Weight):
            if packing := packings.get(weight):
                sizes[weight] = packed.packed_bytes(packing.dtype, weight.outputs, packing.columns)
                sizes[packing.dtype] = packed.codebook(packing.dtype).nbytes
            else:
                itemsize = dtype.itemsize if weight in matrices_of(node.op) else 4
                sizes[weight] = prod(weight.shape) * itemsize
    return sum(sizes.values())


def scratch_bytes(graph: Graph, packings: Mapping[Weight, Packing], dtype: torch.dtype) -> int:
    """For matmuls of packed matrices: once for eager steps, and once in the CUDA graphs' pool."""
    multiplied = (it.op for it in graph.nodes if isinstance(it.op, ops.Projection | ops.LMHead))
    merged = (weights for weights in map(matrices_of, multiplied) if weights[0] in packings)
    shapes = {(sum(it.outputs for it in weights), weights[0].inputs) for weights in merged}
    return 2 * max((packed.scratch_bytes(*shape, dtype) for shape in shapes), default=0)
