"""The definition of each graph op, in plain torch. Every faster kernel is tested against it.

Autograd works through all of it. The sequence ops' arithmetic is in packed_reference.py.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from unpad.errors import UnsupportedError
from unpad.graph import Weight, ops
from unpad.nn import packed_reference
from unpad.nn.context import Context
from unpad.nn.registry import kernel

ACTIVATIONS: Mapping[ops.ActivationName, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}

kernel(ops.Activation, "reference")(lambda op, ctx, x: ACTIVATIONS[op.function](x))
kernel(ops.Gate, "reference")(lambda op, ctx, gate, x: ACTIVATIONS[op.function](gate) * x)
kernel(ops.Add, "reference")(lambda op, ctx, a, b: a + b)
kernel(ops.Slice, "reference")(lambda op, ctx, x: x[:, op.start : op.stop])
kernel(ops.Concat, "reference")(lambda op, ctx, a, b: torch.cat([a, b], 1))
kernel(ops.Dropout, "reference")(lambda op, ctx, x: functional.dropout(x, op.rate, ctx.training))


@kernel(ops.Embed, "reference")
def embed(op: ops.Embed, ctx: Context) -> Tensor:
    index = ctx.tokens if op.index == "tokens" else ctx.positions + op.offset
    return functional.embedding(index, ctx.weight(op.table))


@kernel(ops.ImageFeatures, "reference")
def image_features(op: ops.ImageFeatures, ctx: Context, x: Tensor) -> Tensor:
    if (images := ctx.image_rows()) is None:
        return x
    rows, width = images[0].long(), x.shape[1]
    features = images[1][:, op.slot * width : (op.slot + 1) * width].to(x.dtype)
    return x.index_add(0, rows, features) if op.add else x.index_copy(0, rows, features)


@kernel(ops.Linear, "reference")
def linear(op: ops.Linear, ctx: Context, x: Tensor) -> Tensor:
    return projection(ops.Projection((op,)), ctx, x)


@kernel(ops.Projection, "reference")
def projection(
    op: ops.Projection, ctx: Context, x: Tensor, residual: Tensor | None = None
) -> Tensor:
    y = ctx.matrix(*op.weights).matmul(norm(op.norm, ctx, x) if op.norm else x)
    return projection_epilogue(op, ctx, y, residual)


def projection_epilogue(
    op: ops.Projection, ctx: Context, y: Tensor, residual: Tensor | None
) -> Tensor:
    """What follows the matmul. It may write to y."""
    if (bias := merged_bias(op, ctx, y.dtype)) is not None:
        y += bias
    if op.function:
        first, *second = y.chunk(1 + op.gated, 1)
        y = ACTIVATIONS[op.function](first)
        y = y * second[0] if second else y
    return y if residual is None else y + residual


def merged_bias(op: ops.Projection, ctx: Context, dtype: torch.dtype) -> Tensor | None:
    def bias_of(linear: ops.Linear) -> Tensor:
        return ctx.weight(linear.bias) if linear.bias else ctx.floats([0] * linear.weight.outputs)

    if not any(linear.bias for linear in op.linears):
        return None
    return ctx.constant(op, lambda: torch.cat([bias_of(it) for it in op.linears]).to(dtype))


@kernel(ops.HeadLinear, "reference")
def head_linear(op: ops.HeadLinear, ctx: Context, x: Tensor) -> Tensor:
    matrices = ctx.weight(op.weight).view(op.heads, -1, op.weight.inputs)[:, op.start : op.stop]
    heads = torch.unflatten(x, 1, (op.heads, -1))
    y = heads[..., : op.inputs].transpose(0, 1) @ (matrices if op.transposed else matrices.mT)
    return torch.cat([y.transpose(0, 1), heads[..., op.inputs :]], 2).flatten(1)


@kernel(ops.LMHead, "reference")
def lm_head(op: ops.LMHead, ctx: Context, x: Tensor) -> Tensor:
    logits = ctx.matrix(op.weight).matmul(x).float()
    return soft_cap(logits + ctx.weight(op.bias) if op.bias else logits, op.cap)


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return torch.tanh(logits / cap) * cap if cap else logits


@kernel(ops.Norm, "reference")
def norm(op: ops.Norm, ctx: Context, x: Tensor) -> Tensor:
    groups: Tensor = x.float().unflatten(-1, (-1, op.group))
    if op.centred:
        groups = groups - groups.mean(-1, keepdim=True)
    groups = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + op.eps)
    if op.weight:
        weight = ctx.weight(op.weight).float().view(-1, op.group)
        groups = groups * (weight + op.offset if op.offset else weight)
    if op.bias:
        groups = groups + ctx.weight(op.bias).view(-1, op.group)
    return groups.flatten(-2).to(x.dtype)


@kernel(ops.Scale, "reference")
def scale(op: ops.Scale, ctx: Context, x: Tensor) -> Tensor:
    weight = ctx.optional(op.weight)
    return x * (op.factor if weight is None else ctx.constant(op, lambda: op.factor * weight[0]))


@kernel(ops.Clamp, "reference")
def clamp(op: ops.Clamp, ctx: Context, x: Tensor) -> Tensor:
    return x.clamp(ctx.weight(op.low).to(x.dtype), ctx.weight(op.high).to(x.dtype))


@kernel(ops.SliceHeads, "reference")
def slice_heads(op: ops.SliceHeads, ctx: Context, x: Tensor) -> Tensor:
    return torch.unflatten(x, -1, (-1, op.head_size))[..., op.start : op.stop].flatten(-2)


@kernel(ops.RotaryAngles, "reference")
def rotary_angles(op: ops.RotaryAngles, ctx: Context) -> Tensor:
    frequencies, axes = ctx.constant(
        op, lambda: (ctx.floats(op.frequencies), ctx.floats(op.axes).long())
    )
    rotary = ctx.rotary_positions() if op.axes else None
    angles = (ctx.positions[:, None] if rotary is None else rotary[:, axes]) * frequencies
    both = torch.cat([angles.cos(), angles.sin()], 1)
    if op.temperature:
        beta, period = op.temperature
        both = both * (1 + beta * (ctx.positions[:, None] // period).float().log1p())
    return both if op.scale == 1 else both * op.scale


@kernel(ops.Rope, "reference")
def rope(op: ops.Rope, ctx: Context, x: Tensor, angles: Tensor) -> Tensor:
    return rotate(x.float(), angles, op.head_size, op.start, op.interleaved).to(x.dtype)


def rotate(
    x: Tensor, angles: Tensor | None, head_size: int, start: int = 0, interleaved: bool = False
) -> Tensor:
    if angles is None:
        return x
    cos, sin = angles[:, None].to(x.dtype).chunk(2, -1)
    half = cos.shape[-1]
    widths = [start, half, half, head_size - start - 2 * half]
    before, low, high, after = x.unflatten(-1, (-1, head_size)).split(widths, -1)
    if interleaved:
        low, high = torch.unflatten(torch.cat([low, high], -1), -1, (half, 2)).unbind(-1)
    turned = [low * cos - high * sin, high * cos + low * sin]
    turned = [torch.stack(turned, -1).flatten(-2)] if interleaved else turned
    return torch.cat([before, *turned, after], -1).flatten(-2)


@kernel(ops.Attend, "reference")
def attend(op: ops.Attend, ctx: Context, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Whole sequences need no KV cache, so the caller passes the keys and values."""
    if op.bias or op.kind == "cross":
        raise UnsupportedError("relative biases and cross-attention run only over a paged KV cache")
    seed = torch.randint(1 << 31, (), device=q.device) if op.dropout and ctx.training else None
    slopes, causal = alibi_slopes(op, ctx), op.kind == "causal"
    if ctx.parents is not None and not causal:
        raise UnsupportedError("only causal attention can share a prefix")
    options = slopes, seed, op.cache.head_size, op.scale, op.cache.window or 0, op.dropout
    y, log_sums = packed_reference.attention(
        q, k, v, ctx.offsets, *options, ctx.parents, causal=causal
    )
    return packed_reference.add_sinks(y, log_sums, ctx.weight(op.sinks)) if op.sinks else y


def alibi_slopes(op: ops.Attend, ctx: Context) -> Tensor | None:
    return ctx.constant(op, lambda: ctx.floats(op.alibi_slopes)) if op.alibi_slopes else None


def relative_bias(op: ops.Attend, ctx: Context) -> Tensor | None:
    """[heads, distances]."""
    if (bias := op.bias) is None:
        return None
    return ctx.constant(bias, lambda: ctx.weight(bias.table)[list(bias.buckets)].T.contiguous())


@kernel(ops.LoadHidden, "reference")
def load_hidden(op: ops.LoadHidden, ctx: Context, stored: Tensor) -> Tensor:
    """As for Attend, the caller passes the rows that StoreHidden was given."""
    if ctx.parents is None:
        previous = stored.roll(1, 0)
    else:  # unlike indexing's, an embedding's backward adds repeated rows in a fixed order
        rows = packed_reference.previous_rows(ctx.offsets, ctx.parents, len(stored))
        previous = functional.embedding(rows, stored)
    return previous.masked_fill((ctx.positions == 0)[:, None], 0)


@kernel(ops.CausalConv, "reference")
def causal_conv(op: ops.CausalConv, ctx: Context, x: Tensor) -> Tensor:
    weight, bias, initial = ctx.weight(op.weight), ctx.optional(op.bias), ctx.read_state(op.state)
    y, finals = packed_reference.convolve(x.float(), weight[:, 0], bias, initial, ctx.offsets)
    ctx.write_state(op.state, finals)
    return ACTIVATIONS[op.function](y)


@kernel(ops.SelectiveScan, "reference")
def selective_scan(op: ops.SelectiveScan, ctx: Context, *inputs: Tensor) -> Tensor:
    x, dt, b, c = (value.float() for value in inputs)
    a, skip, initial = decay_rates(op, ctx), ctx.weight(op.skip), ctx.read_state(op.state)
    y, finals = packed_reference.selective_scan(
        x, dt, a, b, c, skip, dt_bias=None, gate=None, initial=initial, offsets=ctx.offsets
    )
    ctx.write_state(op.state, finals)
    return y


@kernel(ops.Mamba2Scan, "reference")
def mamba2_scan(op: ops.Mamba2Scan, ctx: Context, *inputs: Tensor) -> Tensor:
    x, dt, b, c = (value.float() for value in inputs)
    a, skip, dt_bias = decay_rates(op, ctx), ctx.weight(op.skip), ctx.weight(op.dt_bias)
    initial = ctx.read_state(op.state)
    y, finals = packed_reference.mamba2_scan(
        x, dt, a, b, c, skip, dt_bias, initial, ctx.offsets, op.groups, *op.dt_limits
    )
    ctx.write_state(op.state, finals)
    return y


@kernel(ops.GatedDeltaRule, "reference")
def gated_delta_rule(op: ops.GatedDeltaRule, ctx: Context, *inputs: Tensor) -> Tensor:
    q, k, v, dt, beta = (value.float() for value in inputs)
    a, dt_bias, initial = decay_rates(op, ctx), ctx.weight(op.dt_bias), ctx.read_state(op.state)
    y, finals = packed_reference.gated_delta_rule(
        v, q, k, dt, a, beta, dt_bias, initial, ctx.offsets, op.state.shape[1], op.tiled
    )
    ctx.write_state(op.state, finals)
    return y


def decay_rates(op: ops.Scan, ctx: Context) -> Tensor:
    return ctx.constant(op, lambda: -ctx.weight(op.a_log).float().exp())


@kernel(ops.Route, "reference")
def route(op: ops.Route, ctx: Context, scores: Tensor) -> Tensor:
    scores = scores.float()
    if op.function == "softmax":
        ids = _best(scores, op.active)
        chosen = scores.gather(1, ids)
        shares = chosen.softmax(1) if op.normalise else scores.softmax(1).gather(1, ids)
    else:
        scores = scores.sigmoid()
        ranked = scores.detach() + ctx.weight(op.bias) if op.bias else scores.detach()
        ids = _best(_within_best_groups(op, ranked) if op.groups > 1 else ranked, op.active)
        chosen = scores.gather(1, ids)
        shares = chosen / (chosen.sum(1, keepdim=True) + op.eps) if op.normalise else chosen
    shares = shares if op.factor == 1 else shares * op.factor
    return torch.cat([ids.float(), shares * ctx.weight(op.scale)[ids] if op.scale else shares], 1)


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count]


def _within_best_groups(op: ops.Route, scores: Tensor) -> Tensor:
    groups = torch.unflatten(scores, 1, (op.groups, -1))
    sums = groups.topk(2).values.sum(2)
    closed = torch.ones_like(sums, dtype=torch.bool).scatter(1, _best(sums, op.active_groups), 0)
    return groups.masked_fill(closed[..., None], -torch.inf).flatten(1)


@kernel(ops.Experts, "reference")
def experts(op: ops.Experts, ctx: Context, x: Tensor, routes: Tensor) -> Tensor:
    """Groups the rows by expert. No row is dropped or padded."""
    ids, shares = routes.chunk(2, 1)
    chosen = ids.flatten().long()
    order, counts = chosen.argsort(stable=True), chosen.bincount(minlength=op.count)
    gate_up, down = _maps(ctx, op.gate_up, op.gate_up_bias), _maps(ctx, op.down, op.down_bias)
    if op.up:
        halves = gate_up, _maps(ctx, op.up, None)

        def gate_up(expert: int, rows: Tensor) -> Tensor:
            return torch.cat([half(expert, rows) for half in halves], 1)

    groups = x[order // ids.shape[1]].split(counts.tolist())
    outputs = [
        down(expert, _activate_expert(op, gate_up(expert, rows)))
        for expert, rows in enumerate(groups)
        if rows.shape[0]
    ]
    by_row = torch.cat(outputs)[order.argsort()].view(*ids.shape, -1)
    return (by_row * shares[..., None]).sum(1)


def _maps(ctx: Context, weight: Weight, bias: Weight | None) -> Callable[[int, Tensor], Tensor]:
    """(expert, x) -> x W' + b."""
    matrices = ctx.experts(weight)
    if bias is None:
        return lambda expert, x: matrices[expert].matmul(x)
    biases = ctx.weight(bias).unbind()
    return lambda expert, x: matrices[expert].matmul(x).add_(biases[expert])


def _activate_expert(op: ops.Experts, y: Tensor) -> Tensor:
    if not op.gated:
        return ACTIVATIONS[op.function](y)
    gate, up = torch.unflatten(y, 1, (-1, 2)).unbind(2) if op.interleaved else y.chunk(2, 1)
    if op.clamp is None:
        return ACTIVATIONS[op.function](gate) * up
    alpha, limit = op.clamp
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)
