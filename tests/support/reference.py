"""Runs a graph on whole sequences with each op's reference: no KV cache pages, slots or buckets."""

import torch

from unpad.graph import Rows, ops
from unpad.nn import reference
from unpad.nn.context import Context
from unpad.nn.registry import find_kernel


def run_reference(graph, weights, batch):
    """The logits. Weights go by name, in transformers' shapes."""
    return reference_outputs(graph, weights, batch)["logits"]


def reference_outputs(graph, weights, batch):
    """The named outputs, and "logits" if the graph has an LM head.

    Every value is computed for every token. The output rows are selected at the end.
    """
    layout = (torch.tensor(x).long() for x in (batch.tokens, batch.positions, batch.offsets))
    ctx = Context(lambda weight: weights[weight.name], *layout, training=False)
    values, caches, outputs = {}, {}, {}
    for node in graph.nodes:
        inputs = [values[value] for value in node.inputs]
        match op := node.op:
            case ops.Input():
                y = torch.tensor(batch.inputs[op.name])
            case ops.Output():
                y = outputs[op.name] = inputs[0][batch.output_rows]
            case ops.SelectRows():
                y = inputs[0]
            case ops.StoreHidden():
                y = caches[op.cache] = inputs
            case ops.WriteCache():
                y = caches[op.cache] = _rotated(op, inputs[0], *inputs[2:]), inputs[1]
            case ops.Attend():
                y = reference.attend(op, ctx, _rotated(op, *inputs), *caches[op.cache])
            case ops.LoadHidden():
                y = reference.load_hidden(op, ctx, *caches[op.cache])
            case _:
                y = find_kernel(op)(op, ctx, *inputs)
        values[node.output] = y
        if isinstance(op, ops.LMHead):
            outputs["logits"] = y[batch.output_rows] if node.output.rows is Rows.OUTPUTS else y
    return outputs


def _rotated(op, x, angles=None):
    return reference.rotate(x, angles, op.cache.head_size)
