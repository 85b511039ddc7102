"""The "fused" kernels, which take the place of "train" kernels except in runs of release 0.1.0.

They round differently, so those runs would not resume to the same bits with them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from unpad.graph import Weight, ops
from unpad.graph.ir import Op
from unpad.nn.context import Context, DenseMatrix, Matrix
from unpad.nn.registry import find_kernel, kernel
from unpad.training import head, matmul, native, rowwise
from unpad.training.kernels import TrainContext


@kernel(ops.Embed, "fused")
def _embed(op: ops.Embed, ctx: TrainContext) -> Tensor:
    ids = ctx.tokens if op.index == "tokens" else ctx.positions + op.offset
    if (table := ctx.frozen(op.table)) is not None:
        return table.gather(ids)
    return rowwise.embed(ctx.weight(op.table), ids).float() if ids.is_cpu else _unfused(op, ctx)


@kernel(ops.Linear, "fused")
def _linear(op: ops.Linear, ctx: TrainContext, x: Tensor) -> Tensor:
    return matmul.linear(x, _matrix(op.weight, ctx), ctx.optional(op.bias), ctx.adapter(op.weight))


@kernel(ops.Norm, "fused")
def _norm(op: ops.Norm, ctx: Context, x: Tensor) -> Tensor:
    if op.centred or op.bias or not native.takes(x):
        return _unfused(op, ctx, x)
    weight = ctx.weight(op.weight).float().flatten() if op.weight else torch.ones(op.group)
    if op.weight and op.offset:
        weight = weight + op.offset
    if len(weight) < x.shape[1]:
        weight = weight.repeat(x.shape[1] // op.group)
    return rowwise.rms_norm(x, weight, op.group, op.eps)


@kernel(ops.Gate, "fused")
def _gate(op: ops.Gate, ctx: Context, gate: Tensor, x: Tensor) -> Tensor:
    if op.function not in rowwise.GATES or gate.shape != x.shape or not native.takes(gate, x):
        return _unfused(op, ctx, gate, x)
    return rowwise.gate(gate, x, op.function)


@kernel(ops.Rope, "fused")
def _rope(op: ops.Rope, ctx: Context, x: Tensor, angles: Tensor) -> Tensor:
    if op.interleaved or not native.takes(x):
        return _unfused(op, ctx, x, angles)
    return rowwise.rope(x, angles, op.head_size, op.start)


@kernel(ops.Add, "fused")
def _add(op: ops.Add, ctx: Context, a: Tensor, b: Tensor) -> Tensor:
    plain = a.is_cpu and a.dtype == torch.float32 and a.shape == b.shape
    return rowwise.add(a, b) if plain else a + b


@dataclass(frozen=True)
class _ExpertMatrix(DenseMatrix):
    def matmul(self, x: Tensor) -> Tensor:
        return matmul.linear(x, self.weight, None, None)


class _ExpertsContext(TrainContext):
    def experts(self, weight: Weight) -> Sequence[Matrix]:
        found = super().experts(weight)
        return [_ExpertMatrix(it.weight) if isinstance(it, DenseMatrix) else it for it in found]


@kernel(ops.Experts, "fused")
def _experts(op: ops.Experts, ctx: TrainContext, x: Tensor, routes: Tensor) -> Tensor:
    return _unfused(op, _ExpertsContext(**vars(ctx)) if x.is_cpu else ctx, x, routes)


@kernel(ops.LMHead, "fused")
def _lm_head(op: ops.LMHead, ctx: TrainContext, x: Tensor) -> Tensor:
    """The summed loss, or for a scored batch each sequence's log-probability, in float64."""
    batch = ctx.batch
    arguments = x.index_select(0, batch.output_rows), _matrix(op.weight, ctx), batch.targets, op.cap
    if not batch.scored:
        return head.cross_entropy_sum(*arguments)
    assert batch.counts is not None
    each = -head.cross_entropy_rows(*arguments).double()
    owners = torch.repeat_interleave(batch.counts, output_size=len(each))
    return each.new_zeros(len(batch.counts)).index_add(0, owners, each)


def _matrix(weight: Weight, ctx: TrainContext) -> Tensor | matmul.FrozenMatrix:
    """[outputs, inputs]."""
    if (frozen := ctx.frozen(weight)) is not None:
        return frozen
    return ctx.weight(weight).T if weight.transposed else ctx.weight(weight)


def _unfused(op: Op, ctx: Context, *inputs: Tensor) -> Tensor:
    y: Tensor = find_kernel(op, "train")(op, ctx, *inputs)
    return y
