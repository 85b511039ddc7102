"""What a Mamba or Mamba-2 layer computes over flat tokens.

mamba-ssm and transformers give a layer's parts the same names, so these serve layers of both.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from unpad.nn import cpu, packed


@dataclass(frozen=True)
class State:
    """What each sequence leaves behind. None stands for a start from nothing."""

    conv: Tensor | None = None  # [sequences, channels, taps]: the last inputs, oldest first
    scan: Tensor | None = None  # [sequences, channels, state size]


@dataclass(frozen=True)
class Mamba2Options:
    groups: int
    dt_limits: tuple[float, float]
    eps: float | None  # None: no norm
    norm_before_gate: bool = False
    mlp_width: int = 0  # columns that bypass the scan through a gated MLP


def mamba(
    layer: Any, x: Tensor, offsets: Tensor, state: State | None = None, mask: Tensor | None = None
) -> tuple[Tensor, State | None]:
    """x is [tokens, width] and mask [tokens, 1]. Given a state, it also returns the next one."""
    inner, gate = _split(layer.in_proj(_masked(x, mask)), *[layer.A_log.shape[0]] * 2)
    inner, conv_state = _convolve(layer.conv1d, inner, offsets, state)
    inner = _masked(inner, mask)
    size, projected = layer.A_log.shape[1], layer.x_proj(inner)
    dt, b, c = projected.split([projected.shape[1] - 2 * size, size, size], 1)
    if is_bare(layer.dt_proj):  # the scan adds the bias for free, and in f32
        dt, dt_bias = functional.linear(dt, layer.dt_proj.weight), layer.dt_proj.bias
    else:
        dt, dt_bias = layer.dt_proj(dt), None
    scanned = inner, dt, -layer.A_log.float().exp(), b, c, layer.D, offsets
    if state is None:
        return layer.out_proj(packed.selective_scan(*scanned, dt_bias=dt_bias, gate=gate)), None
    y, scan_state = packed.selective_scan(
        *scanned, dt_bias=dt_bias, gate=gate, initial_state=state.scan, return_state=True
    )
    return layer.out_proj(y), State(conv_state, scan_state)


def mamba2(
    layer: Any,
    options: Mamba2Options,
    x: Tensor,
    offsets: Tensor,
    state: State | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, State | None]:
    """As `mamba`."""
    projected = layer.in_proj(_masked(x, mask))
    heads, convolved, mlp = layer.A_log.shape[0], layer.conv1d.weight.shape[0], options.mlp_width
    width = projected.shape[1] - 2 * mlp - convolved - heads
    mlp_gate, mlp_input, gate, inner, dt = _split(projected, mlp, mlp, width, convolved, heads)
    inner, conv_state = _convolve(layer.conv1d, inner, offsets, state)
    inner, b, c = _split(_masked(inner, mask), width, *[(convolved - width) // 2] * 2)

    skip_by_head = layer.D.shape[0] == heads
    scanned = (
        inner,
        dt,
        -layer.A_log.float().exp(),
        b,
        c,
        layer.D if skip_by_head else None,
        offsets,
    )
    settings = {"groups": options.groups, "dt_bias": layer.dt_bias, "dt_limits": options.dt_limits}
    if state is None:
        y = packed.head_scan(*scanned, **settings)
    else:
        y, last = packed.head_scan(
            *scanned, **settings, initial_state=state.scan, return_state=True
        )
        state = State(conv_state, last)
    y = y if skip_by_head else y + (layer.D * inner).to(y.dtype)

    if options.eps is None:
        y = y * functional.silu(gate)
    elif options.norm_before_gate:
        groups = y.float().unflatten(1, (options.groups, -1))
        normed = functional.rms_norm(groups, groups.shape[-1:], eps=options.eps).flatten(1)
        y = (normed * layer.norm.weight * functional.silu(gate.float())).to(y.dtype)
    else:
        group = width // options.groups
        y = packed.gated_norm(y, gate, layer.norm.weight, group=group, eps=options.eps)
    if mlp:
        y = torch.cat([functional.silu(mlp_gate) * mlp_input, y], 1)
    return layer.out_proj(y), state


def is_bare(linear: nn.Module) -> bool:
    """Whether using its weights is the same as calling it: no adapter, and no hook."""
    return (
        type(linear) is nn.Linear
        and "forward" not in linear.__dict__
        and not (linear._forward_hooks or linear._forward_pre_hooks)
        and not (linear._backward_hooks or linear._backward_pre_hooks)
    )


class _SplitColumns(torch.autograd.Function):
    """Joins the gradients in huge pages. Faults in small ones take a tenth of a layer's time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *widths: int) -> tuple[Tensor, ...]:
        return x.split_with_sizes(widths, 1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        joined = cpu.empty(len(grads[0]), sum(grad.shape[1] for grad in grads))
        for part, grad in zip(
            joined.split_with_sizes([g.shape[1] for g in grads], 1), grads, strict=True
        ):
            part.copy_(grad)
        return joined, *[None] * len(grads)


def _split(x: Tensor, *widths: int) -> tuple[Tensor, ...]:
    if x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling():
        return _SplitColumns.apply(x, *widths)  # type: ignore[no-untyped-call,no-any-return]
    return x.split_with_sizes(widths, 1)


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask.to(x.dtype)


def _convolve(
    conv: Any, x: Tensor, offsets: Tensor, state: State | None
) -> tuple[Tensor, Tensor | None]:
    weight, history = conv.weight.squeeze(1), state.conv if state else None
    y = packed.causal_conv(x, weight, conv.bias, offsets, history=history)
    return y, packed.last_inputs(x, offsets, weight.shape[1], history) if state else None
