"""What a Mamba, Mamba-2, Gated DeltaNet or convolution layer computes over flat tokens.

mamba-ssm and transformers give a layer's parts the same names, so these serve layers of both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from unpad.nn import packed


@dataclass(frozen=True)
class State:
    """Each sequence's recurrent state. None stands for zeros."""

    conv: Tensor | None = None  # [sequences, channels, taps]: the last inputs, oldest first
    scan: Tensor | None = None  # [sequences, channels, state size]


@dataclass(frozen=True)
class Mamba2Options:
    width: int  # columns that are scanned
    groups: int
    dt_limits: tuple[float, float]
    eps: float | None  # None: no norm
    norm_before_gate: bool = False
    mlp_width: int = 0  # columns that bypass the scan through a gated MLP


def mamba(
    layer: Any, x: Tensor, offsets: Tensor, state: State | None = None, mask: Tensor | None = None
) -> tuple[Tensor, State | None]:
    """x is [tokens, width] and mask [tokens, 1]. Given a state, it also returns the next one."""
    inner, gate = _project(layer.in_proj, _masked(x, mask), [layer.A_log.shape[0]] * 2)
    (inner,), conv_state = _convolve(layer.conv1d, [inner], offsets, state)
    inner = _masked(inner, mask)
    size, projected = layer.A_log.shape[1], layer.x_proj(inner)
    dt, b, c = projected.split([projected.shape[1] - 2 * size, size, size], 1)
    if _is_plain_linear(layer.dt_proj):  # the scan adds the bias for free, and in f32
        dt, dt_bias = functional.linear(dt, layer.dt_proj.weight), layer.dt_proj.bias
    else:
        dt, dt_bias = layer.dt_proj(dt), None
    scanned = inner, dt, -layer.A_log.float().exp(), b, c, layer.D, offsets
    y, state = _scan(packed.selective_scan, scanned, state, conv_state, dt_bias=dt_bias, gate=gate)
    return layer.out_proj(y), state


def mamba2(
    layer: Any,
    options: Mamba2Options,
    x: Tensor,
    offsets: Tensor,
    state: State | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, State | None]:
    """As `mamba`."""
    heads, width, mlp = layer.A_log.shape[0], options.width, options.mlp_width
    shared = layer.conv1d.weight.shape[0] - width  # the columns of b and c
    widths = [mlp, mlp] * bool(mlp) + [width, width, shared + heads]
    *bypass, gate, inner, rest = _project(layer.in_proj, _masked(x, mask), widths)
    bc, dt = rest.split_with_sizes([shared, heads], 1)
    (inner, bc), conv_state = _convolve(layer.conv1d, [inner, bc], offsets, state)
    inner, (b, c) = _masked(inner, mask), _masked(bc, mask).chunk(2, 1)

    skip_by_head = layer.D.shape[0] == heads
    skip = layer.D if skip_by_head else None
    scanned = inner, dt, -layer.A_log.float().exp(), b, c, skip, offsets
    settings = {"groups": options.groups, "dt_bias": layer.dt_bias, "dt_limits": options.dt_limits}
    y, state = _scan(packed.mamba2_scan, scanned, state, conv_state, **settings)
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
        y = torch.cat([functional.silu(bypass[0]) * bypass[1], y], 1)
    return layer.out_proj(y), state


def gated_delta_net(
    layer: Any, x: Tensor, offsets: Tensor, state: State | None = None, mask: Tensor | None = None
) -> tuple[Tensor, State | None]:
    """As `mamba`, for transformers' Qwen3.5."""
    x, widths = _masked(x, mask), [layer.key_dim, layer.key_dim, layer.value_dim]
    gates = layer.in_proj_z(x), layer.in_proj_b(x), layer.in_proj_a(x)
    return _delta_rule(layer, [*_project(layer.in_proj_qkv, x, widths), *gates], offsets, state)


def interleaved_delta_net(
    layer: Any, x: Tensor, offsets: Tensor, state: State | None = None, mask: Tensor | None = None
) -> tuple[Tensor, State | None]:
    """As `mamba`, for transformers' Qwen3-Next, whose projections go key head by key head."""
    x = _masked(x, mask)[None]
    parts = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    return _delta_rule(layer, [part[0].flatten(1) for part in parts], offsets, state)


def short_conv(
    layer: Any, x: Tensor, offsets: Tensor, state: State | None = None, mask: Tensor | None = None
) -> tuple[Tensor, State | None]:
    """As `mamba`, for transformers' LFM2: a convolution between two gates, and no scan."""
    before, after, inner = _project(layer.in_proj, _masked(x, mask), [x.shape[1]] * 3)
    (y,), conv_state = _convolve(layer.conv, [before * inner], offsets, state, silu=False)
    return layer.out_proj(after * y), None if state is None else State(conv_state)


def _delta_rule(
    layer: Any, projected: list[Tensor], offsets: Tensor, state: State | None
) -> tuple[Tensor, State | None]:
    *parts, gate, beta, dt = projected
    (q, k, v), conv_state = _convolve(layer.conv1d, parts, offsets, state)
    scanned = q, k, v, dt, -layer.A_log.float().exp(), beta, offsets
    settings = {"key_size": layer.head_k_dim, "dt_bias": layer.dt_bias}
    y, state = _scan(packed.gated_delta_rule, scanned, state, conv_state, **settings)
    normed = layer.norm(*(part.reshape(-1, layer.head_v_dim) for part in (y, gate)))
    return layer.out_proj(normed.view(y.shape)), state


def _scan(
    op: Any, inputs: tuple[Any, ...], state: State | None, conv_state: Tensor | None, **options: Any
) -> tuple[Tensor, State | None]:
    if state is None:
        return op(*inputs, **options), None
    y, scan_state = op(*inputs, **options, initial_state=state.scan, return_state=True)
    return y, State(conv_state, scan_state)


def _is_plain_linear(linear: nn.Module) -> bool:
    """Whether using its weights is the same as calling it: no adapter, quantised weight or hook."""
    return (
        type(linear) is nn.Linear
        and type(linear.weight) in (nn.Parameter, Tensor)
        and "forward" not in linear.__dict__
        and not (linear._forward_hooks or linear._forward_pre_hooks)
        and not (linear._backward_hooks or linear._backward_pre_hooks)
    )


def _project(linear: Any, x: Tensor, widths: list[int]) -> Sequence[Tensor]:
    """The projection's columns in parts.

    With one matmul for each part, backward concatenates the weight's gradients instead of the
    outputs', which take a tenth of a layer's time. That pays once tokens outnumber input columns.
    """
    if not _is_plain_linear(linear) or torch.compiler.is_compiling() or x.shape[0] < x.shape[1]:
        whole: Tensor = linear(x)
        return whole.split_with_sizes(widths, 1)
    return [functional.linear(x, *part) for part in _parameters(linear.weight, linear.bias, widths)]


def _convolve(
    conv: Any, parts: list[Tensor], offsets: Tensor, state: State | None, silu: bool = True
) -> tuple[list[Tensor], Tensor | None]:
    """Convolves each part with its own channels of `conv`, and returns their joint state."""
    widths, taps = [x.shape[1] for x in parts], conv.weight.shape[2]
    parameters = _parameters(conv.weight.squeeze(1), conv.bias, widths)
    histories = _split(state.conv if state else None, widths, 1)
    results = [
        packed.causal_conv(x, weight, bias, offsets, silu=silu, history=history)
        for x, (weight, bias), history in zip(parts, parameters, histories, strict=True)
    ]
    if state is None:
        return results, None
    pairs = zip(parts, histories, strict=True)
    return results, torch.cat([packed.last_inputs(x, offsets, taps, past) for x, past in pairs], 1)


def _parameters(
    weight: Tensor, bias: Tensor | None, widths: list[int]
) -> list[tuple[Tensor, Tensor | None]]:
    return list(zip(weight.split_with_sizes(widths), _split(bias, widths, 0), strict=True))


def _split(x: Tensor | None, widths: list[int], dim: int) -> Sequence[Tensor | None]:
    return [None] * len(widths) if x is None else x.split_with_sizes(widths, dim)


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask.to(x.dtype)
