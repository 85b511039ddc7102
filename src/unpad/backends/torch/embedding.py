"""Looks up the rows of a table that may be packed, or split between ranks."""

from collections.abc import Callable

from torch import Tensor

from unpad.backends.torch.context import StepContext
from unpad.backends.torch.packed import PackedMatrix
from unpad.graph import ops
from unpad.graph.sharding import ShardedEmbed
from unpad.nn.registry import kernel


@kernel(ops.Embed, "torch")
@kernel(ShardedEmbed, "torch")
def embed(
    op: ops.Embed,
    ctx: StepContext,
    gather: Callable[[PackedMatrix, Tensor], Tensor] = PackedMatrix.gather,
) -> Tensor:
    def rows(ids: Tensor) -> Tensor:
        if isinstance(table := ctx.matrix(op.table), PackedMatrix):
            return gather(table, ids)
        return ctx.weight(op.table).index_select(0, ids)

    if not isinstance(op, ShardedEmbed):
        return rows(ctx.tokens if op.index == "tokens" else ctx.positions + op.offset)
    ids = ctx.tokens - op.first
    ours = ids.clamp(0, op.table.outputs - 1)
    return rows(ours).masked_fill_((ours != ids)[:, None], 0)
