"""How each op is computed under autograd. A new op needs one entry in `RULES`.

A rule takes the op, its scope, the batch and the op's inputs. It returns the call's outputs, and
after them any losses, each summed over the batch's targets: so do the head and a router.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from unpad.backends.torch.reference import (
    FUNCTIONS,
    load_hidden,
    norm,
    rope,
    rotary_angles,
    route,
    slice_heads,
)
from unpad.graph import Weight, ops
from unpad.graph.ir import Op
from unpad.nn import packed
from unpad.training import experts
from unpad.training.batches import Batch
from unpad.training.loss import cross_entropy_sum
from unpad.training.passes import GatedNorm, Split


class Weights(Protocol):
    training: bool

    def tensor(self, weight: Weight) -> Tensor: ...
    def optional(self, weight: Weight | None) -> Tensor | None: ...
    def adapter(self, weight: Weight) -> tuple[Tensor, Tensor, float] | None: ...


def _embed(op: ops.Embed, w: Weights, batch: Batch) -> Tensor:
    index = batch.tokens if op.index == "tokens" else batch.positions
    return functional.embedding(index, w.tensor(op.table)).float()


def _linear(op: ops.Linear, w: Weights, batch: Batch, x: Tensor) -> Tensor:
    weight = w.tensor(op.weight)
    y = functional.linear(x, weight.T if op.weight.transposed else weight, w.optional(op.bias))
    if adapter := w.adapter(op.weight):
        down, up, scale = adapter
        y = torch.addmm(y, functional.linear(x, down), up.T, alpha=scale)
    return y


def _norm(op: ops.Norm, w: Weights, batch: Batch, x: Tensor) -> Tensor:
    weight, bias = w.optional(op.weight), w.optional(op.bias)
    if op.centred and op.group == x.shape[1] and not op.offset:  # torch has one kernel for it
        return functional.layer_norm(x.float(), (op.group,), weight, bias, op.eps)
    return norm(op, x, weight, bias)


def _scale(op: ops.Scale, w: Weights, batch: Batch, x: Tensor) -> Tensor:
    return x * (op.factor * w.tensor(op.weight) if op.weight else op.factor)


def _gated_norm(op: GatedNorm, w: Weights, batch: Batch, gate: Tensor, x: Tensor) -> Tensor:
    assert op.norm.weight
    weight = w.tensor(op.norm.weight)
    return packed.gated_norm(x, gate, weight, group=op.norm.group, eps=op.norm.eps)


def _attend(op: ops.Attend, w: Weights, batch: Batch, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return packed.attention(
        q,
        k,
        v,
        batch.offsets,
        head_size=op.cache.head_size,
        scale=op.scale,
        window=op.cache.window,
        alibi_slopes=op.alibi_slopes or None,
        dropout=op.dropout if w.training else 0.0,
    )


def _conv(op: ops.CausalConv, w: Weights, batch: Batch, x: Tensor) -> Tensor:
    return packed.causal_conv(x, w.tensor(op.weight).squeeze(1), w.optional(op.bias), batch.offsets)


def _selective_scan(
    op: ops.SelectiveScan,
    w: Weights,
    batch: Batch,
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    gate: Tensor | None = None,
) -> Tensor:
    a = -w.tensor(op.a_log).float().exp()
    return packed.selective_scan(x, dt, a, b, c, w.tensor(op.skip), batch.offsets, gate=gate)


def _mamba2_scan(
    op: ops.Mamba2Scan, w: Weights, batch: Batch, x: Tensor, dt: Tensor, b: Tensor, c: Tensor
) -> Tensor:
    return packed.mamba2_scan(
        x,
        dt,
        -w.tensor(op.a_log).exp(),
        b,
        c,
        w.tensor(op.skip),
        batch.offsets,
        groups=op.groups,
        dt_bias=w.tensor(op.dt_bias),
        dt_limits=op.dt_limits,
    )


def _gated_delta_rule(
    op: ops.GatedDeltaRule,
    w: Weights,
    batch: Batch,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
) -> Tensor:
    return packed.gated_delta_rule(
        q,
        k,
        v,
        a,
        -w.tensor(op.a_log).float().exp(),
        b,
        batch.offsets,
        key_size=op.state.shape[1],
        dt_bias=w.tensor(op.dt_bias),
        tiled=op.tiled,
    )


def _route(op: ops.Route, w: Weights, batch: Batch, scores: Tensor) -> tuple[Tensor, ...]:
    routes = route(op, scores, w.optional(op.scale))
    if not (op.balance and w.training):
        return (routes,)
    return routes, op.balance * experts.imbalance(scores, routes[:, : op.active].long(), batch)


def _experts(op: ops.Experts, w: Weights, batch: Batch, x: Tensor, routes: Tensor) -> Tensor:
    return experts.mix(x, routes, w.tensor(op.gate_up), w.tensor(op.down), FUNCTIONS[op.function])


def _head(op: ops.LMHead, w: Weights, batch: Batch, x: Tensor) -> Tensor:
    rows = x.index_select(0, batch.output_rows)
    return cross_entropy_sum(rows, w.tensor(op.weight), batch.targets, op.cap)


RULES: Mapping[type[Op], Callable[..., Any]] = {
    ops.Embed: _embed,
    ops.Linear: _linear,
    ops.Norm: _norm,
    ops.Activation: lambda op, w, batch, x: FUNCTIONS[op.function](x),
    ops.Gate: lambda op, w, batch, gate, x: FUNCTIONS[op.function](gate) * x,
    ops.Add: lambda op, w, batch, a, b: a + b,
    ops.Scale: _scale,
    ops.SliceHeads: lambda op, w, batch, x: slice_heads(op, x),
    ops.Slice: lambda op, w, batch, x: x[:, op.start : op.stop],
    ops.Concat: lambda op, w, batch, a, b: torch.cat([a, b], 1),
    ops.StoreHidden: lambda op, w, batch, x: x,
    ops.LoadHidden: lambda op, w, batch, x: load_hidden(x, batch.positions),
    ops.Dropout: lambda op, w, batch, x: functional.dropout(x, op.rate, w.training),
    ops.RotaryAngles: lambda op, w, batch: rotary_angles(op, batch.positions),
    ops.Rope: lambda op, w, batch, x, angles: rope(x, angles, op.head_size),
    ops.WriteCache: lambda op, w, batch, keys, values: (keys, values),
    ops.Attend: _attend,
    ops.CausalConv: _conv,
    ops.SelectiveScan: _selective_scan,
    ops.Mamba2Scan: _mamba2_scan,
    ops.GatedDeltaRule: _gated_delta_rule,
    ops.Route: _route,
    ops.Experts: _experts,
    ops.LMHead: _head,
    Split: lambda op, w, batch, x: x.split(op.widths, 1),
    GatedNorm: _gated_norm,
}
