"""The "train" kernels: faster under autograd than an op's reference, or with a loss of their own.

A kernel returns its outputs, and then any losses, each summed over the batch's targets.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from unpad.graph import Weight, ops
from unpad.nn import packed, reference
from unpad.nn.context import Context, Matrix
from unpad.nn.registry import kernel
from unpad.training.batches import Batch
from unpad.training.legacy_head import cross_entropy_sum
from unpad.training.loss import load_balancing_loss
from unpad.training.matmul import FrozenMatrix
from unpad.training.passes import ExpandedAttention, GatedNorm, Split
from unpad.training.quantised import experts_of


@dataclass
class TrainContext(Context):
    batch: Batch
    adapter: Callable[[Weight], tuple[Tensor, Tensor, float] | None]  # LoRA's down, up and scale
    frozen: Callable[[Weight], FrozenMatrix | None] = lambda weight: None  # in place of `weight`

    def experts(self, weight: Weight) -> Sequence[Matrix]:
        stack = self.frozen(weight)
        return super().experts(weight) if stack is None else experts_of(weight, stack)


# passes.lower hands these outputs to Attend and LoadHidden as inputs.
kernel(ops.WriteCache, "train")(lambda op, ctx, keys, values: (keys, values))
kernel(ops.StoreHidden, "train")(lambda op, ctx, x: x)

kernel(Split, "train")(lambda op, ctx, x: x.split(op.widths, 1))
# Under autocast the residual stream stays in float32, and queries and keys in 16 bits.
kernel(ops.Embed, "train")(lambda op, ctx: reference.embed(op, ctx).float())
kernel(ops.Rope, "train")(
    lambda op, ctx, x, angles: reference.rotate(x, angles, op.head_size, op.start, op.interleaved)
)


@kernel(ops.Linear, "train")
def _linear(op: ops.Linear, ctx: TrainContext, x: Tensor) -> Tensor:
    weight = ctx.weight(op.weight)
    y = functional.linear(x, weight.T if op.weight.transposed else weight, ctx.optional(op.bias))
    if adapter := ctx.adapter(op.weight):
        down, up, scale = adapter
        y = torch.addmm(y, functional.linear(x, down), up.T, alpha=scale)
    return y


@kernel(ops.Norm, "train")
def _norm(op: ops.Norm, ctx: Context, x: Tensor) -> Tensor:
    if op.centred and op.group == x.shape[1] and not op.offset:  # torch has a fused kernel for it
        weight, bias = ctx.optional(op.weight), ctx.optional(op.bias)
        return functional.layer_norm(x.float(), (op.group,), weight, bias, op.eps)
    return reference.norm(op, ctx, x)


@kernel(GatedNorm, "train")
def _gated_norm(op: GatedNorm, ctx: Context, gate: Tensor, x: Tensor) -> Tensor:
    return packed.gated_norm(x, gate, ctx.weight(op.weight), group=op.group, eps=op.eps)


@kernel(ops.Attend, "train")
def _attend(op: ops.Attend, ctx: Context, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if op.kind != "causal" or op.bias or op.cache.latent:
        return reference.attend(op, ctx, q, k, v)
    return packed.attention(
        *(q, k, v, ctx.offsets),
        head_size=op.cache.head_size,
        scale=op.scale,
        window=op.cache.window,
        alibi_slopes=op.alibi_slopes or None,
        dropout=op.dropout if ctx.training else 0.0,
        sinks=ctx.optional(op.sinks),
        parents=ctx.parents,
    )


@kernel(ExpandedAttention, "train")
def _expanded_attention(op: ExpandedAttention, ctx: Context, *inputs: Tensor) -> Tensor:
    q, both = (torch.unflatten(x, 1, (op.heads, -1)) for x in inputs[:2])
    plain, v = both.split_with_sizes([both.shape[2] - op.value_size, op.value_size], 2)
    k = torch.cat([plain, inputs[2][:, None].expand(-1, op.heads, -1).to(plain.dtype)], 2)
    # The kernels take one head size, so the narrower heads get columns of zeros.
    size = max(k.shape[2], op.value_size)
    q, k, v = (
        (x if x.shape[2] == size else functional.pad(x, (0, size - x.shape[2]))).flatten(1)
        for x in (q, k, v)
    )
    dropout = op.dropout if ctx.training else 0.0
    y = packed.attention(
        q, k, v, ctx.offsets, head_size=size, scale=op.scale, dropout=dropout, parents=ctx.parents
    )
    return torch.unflatten(y, 1, (op.heads, size))[..., : op.value_size].flatten(1)


@kernel(ops.CausalConv, "train")
def _causal_conv(op: ops.CausalConv, ctx: Context, x: Tensor) -> Tensor:
    weight, bias = ctx.weight(op.weight).squeeze(1), ctx.optional(op.bias)
    return packed.causal_conv(
        x, weight, bias, ctx.offsets, silu=op.function == "silu", parents=ctx.parents
    )


@kernel(ops.SelectiveScan, "train")
def _selective_scan(op: ops.SelectiveScan, ctx: Context, *inputs: Tensor) -> Tensor:
    x, dt, b, c, *fused = inputs  # passes.lower may append the gate that follows the scan
    a, skip = reference.decay_rates(op, ctx), ctx.weight(op.skip)
    return packed.selective_scan(
        x, dt, a, b, c, skip, ctx.offsets, gate=fused[0] if fused else None, parents=ctx.parents
    )


@kernel(ops.Mamba2Scan, "train")
def _mamba2_scan(op: ops.Mamba2Scan, ctx: Context, *inputs: Tensor) -> Tensor:
    (x, dt, b, c), a = inputs, reference.decay_rates(op, ctx)
    skip, dt_bias = ctx.weight(op.skip), ctx.weight(op.dt_bias)
    return packed.mamba2_scan(
        *(x, dt, a, b, c, skip, ctx.offsets),
        groups=op.groups,
        dt_bias=dt_bias,
        dt_limits=op.dt_limits,
        parents=ctx.parents,
    )


@kernel(ops.GatedDeltaRule, "train")
def _gated_delta_rule(op: ops.GatedDeltaRule, ctx: Context, *inputs: Tensor) -> Tensor:
    (q, k, v, dt, beta), a = inputs, reference.decay_rates(op, ctx)
    key_size, dt_bias = op.state.shape[1], ctx.weight(op.dt_bias)
    return packed.gated_delta_rule(
        *(q, k, v, dt, a, beta, ctx.offsets),
        key_size=key_size,
        dt_bias=dt_bias,
        tiled=op.tiled,
        parents=ctx.parents,
    )


@kernel(ops.Route, "train")
def _route(op: ops.Route, ctx: TrainContext, scores: Tensor) -> tuple[Tensor, ...]:
    routes = reference.route(op, ctx, scores)
    if not (op.balance and ctx.training):
        return (routes,)
    return routes, op.balance * load_balancing_loss(
        scores, routes[:, : op.active].long(), ctx.batch
    )


@kernel(ops.LMHead, "train")
def _lm_head(op: ops.LMHead, ctx: TrainContext, x: Tensor) -> Tensor:
    rows = x.index_select(0, ctx.batch.output_rows)
    return cross_entropy_sum(rows, ctx.weight(op.weight), ctx.batch.targets, op.cap)
