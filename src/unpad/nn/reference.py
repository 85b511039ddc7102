"""The packed ops in plain torch, for devices that have no kernel. `ops.py` gives the shapes.

The scans go token by token and their backward keeps every state, so they are slow and large.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from unpad.errors import OptionError

_QUERY_TILE = 128


def evaluate(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls one of this file's functions in f32, whatever the dtypes and autocast."""
    with torch.autocast(arguments[0].device.type, enabled=False):
        return function(*(x.float() if _is_float(x) else x for x in arguments))


def gradients(
    function: Callable[..., Any], upstream: Sequence[Tensor | None], *arguments: Any
) -> list[Tensor]:
    """The gradient of each floating-point argument. Outputs with no upstream are left out."""
    places = [place for place, x in enumerate(arguments) if _is_float(x)]

    def call(*tensors: Tensor) -> list[Tensor]:
        given = dict(zip(places, tensors, strict=True))
        results = evaluate(function, *(given.get(place, x) for place, x in enumerate(arguments)))
        results = results if isinstance(results, tuple) else (results,)
        return [y for y, grad in zip(results, upstream, strict=True) if grad is not None]

    pull_back = torch.func.vjp(call, *(arguments[place] for place in places))[1]
    found = pull_back([grad.float() for grad in upstream if grad is not None])
    return [grad.clone(memory_format=torch.contiguous_format) for grad in found]


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor, silu: bool
) -> Tensor:
    positions = torch.cat([torch.arange(stop - start) for start, stop in _spans(offsets, x)])
    positions = positions.to(x.device)[:, None]
    y = x * weight[:, -1]
    for lag in range(1, weight.shape[1]):
        y = y + torch.where(positions >= lag, x.roll(lag, 0), 0) * weight[:, -1 - lag]
    y = y if bias is None else y + bias
    return functional.silu(y) if silu else y


def selective_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor | None,
    dt_bias: Tensor | None,
    gate: Tensor | None,
    initial: Tensor | None,
    offsets: Tensor,
    softplus: bool,
    keep_state: bool,
) -> tuple[Tensor, Tensor]:
    step = _step(dt, dt_bias, softplus)[:, None]
    y, final = _recur(x[:, None], step, a, b[:, None], c[:, None], initial, offsets)
    y = y if skip is None else y + skip * x
    y = y if gate is None else y * functional.silu(gate)
    return y, final if keep_state else x.new_empty(0)


def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor | None,
    dt_bias: Tensor | None,
    initial: Tensor | None,
    offsets: Tensor,
    groups: int,
    dt_min: float,
    dt_max: float,
    softplus: bool,
    keep_state: bool,
) -> tuple[Tensor, Tensor]:
    size = x.shape[1] // len(a)
    step = _step(dt, dt_bias, softplus).clamp(dt_min, dt_max).repeat_interleave(size, 1)
    rate = a.repeat_interleave(size).view(groups, -1, 1)
    by_group = [torch.unflatten(part, 1, (groups, -1)) for part in (x, step, b, c)]
    y, final = _recur(by_group[0], by_group[1], rate, by_group[2], by_group[3], initial, offsets)
    y = y if skip is None else y + skip.repeat_interleave(size) * x
    return y, final if keep_state else x.new_empty(0)


def gated_delta_rule(
    v: Tensor,
    q: Tensor,
    k: Tensor,
    dt: Tensor,
    a: Tensor,
    beta: Tensor,
    dt_bias: Tensor | None,
    initial: Tensor | None,
    offsets: Tensor,
    key_size: int,
    tiled: bool,
    keep_state: bool,
) -> tuple[Tensor, Tensor]:
    heads, key_heads = torch.arange(len(a), device=v.device), k.shape[1] // key_size
    served_by = heads % key_heads if tiled else heads // (len(a) // key_heads)
    q, k = (torch.unflatten(x, 1, (-1, key_size, 1))[:, served_by] for x in (q, k))
    q, k = (x * torch.rsqrt(x.square().sum(2, keepdim=True) + 1e-6) for x in (q, k))
    decay, write = torch.exp(a * _step(dt, dt_bias, True))[..., None, None], beta.sigmoid()
    tokens = list(zip(q, k, torch.unflatten(v, 1, (len(a), 1, -1)), decay, write, strict=True))
    shape = len(a), key_size, v.shape[1] // len(a)
    outputs, finals = [v[:0]], []
    for sequence, (start, stop) in enumerate(_spans(offsets, v)):
        state = v.new_zeros(shape) if initial is None else initial[sequence].reshape(shape)
        for q_now, k_now, v_now, decay_now, write_now in tokens[start:stop]:
            state = decay_now * state
            error = v_now - (k_now * state).sum(1, keepdim=True)
            state = state + k_now * (write_now[:, None, None] * error)
            outputs.append((q_now * state).sum(1).view(1, -1))
        finals.append(state.flatten(0, 1))
    y = torch.cat(outputs) * key_size**-0.5
    return y, torch.stack(finals) if keep_state else v.new_empty(0)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, group: int, eps: float) -> Tensor:
    gated = torch.unflatten(x * functional.silu(gate), 1, (-1, group))
    return (gated * torch.rsqrt(gated.square().mean(-1, keepdim=True) + eps)).flatten(1) * weight


def attention(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, *options: Any) -> list[Tensor]:
    head_size, window = options[2], options[4]
    y, log_sums = q.new_empty(q.shape), q.new_empty(len(q), q.shape[1] // head_size)
    for rows, seen in _tiles(offsets, q, window):
        y[rows], log_sums[rows] = _attend(q[rows], k[seen], v[seen], rows, seen, *options)
    return [y, log_sums]


def attention_backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, *options: Any
) -> list[Tensor]:
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    for rows, seen in _tiles(offsets, q, options[4]):
        parts = gradients(
            _attend, (dy[rows], None), q[rows], k[seen], v[seen], rows, seen, *options
        )
        dq[rows] = parts[0]
        dk[seen] += parts[1]
        dv[seen] += parts[2]
    return [dq, dk, dv]


def dropout_draws(seed: Tensor, heads: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """A number in [0, 1) for each head, query row and key row: a hash, so no mask is stored."""

    def mix(bits: Tensor) -> Tensor:
        bits = bits & 0xFFFFFFFF
        for factor in (0x21F0AAAD, 0x735A2D97):
            bits = (bits ^ bits >> 15) * factor & 0xFFFFFFFF
        return bits ^ bits >> 15

    return (mix(mix(mix(seed + heads) + queries) ^ keys * 0x9E3779B1) >> 8) / (1 << 24)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rows: slice,
    seen: slice,
    slopes: Tensor | None,
    seed: Tensor | None,
    head_size: int,
    scale: float,
    window: int,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    k, v = (torch.unflatten(x, 1, (-1, head_size)) for x in (k, v))
    q = torch.unflatten(q, 1, (k.shape[1], -1, head_size))
    queries = torch.arange(rows.start, rows.stop, device=q.device)[:, None]
    keys = torch.arange(seen.start, seen.stop, device=q.device)
    distance = queries - keys
    scores = torch.einsum("qgrs,kgs->grqk", q, k).flatten(0, 1) * scale
    if slopes is not None:
        scores = scores - slopes[:, None, None] * distance
    scores = scores.masked_fill((distance < 0) | (distance >= (window or rows.stop)), -torch.inf)
    shares = scores.softmax(-1)
    if seed is not None:
        heads = torch.arange(len(scores), device=q.device)[:, None, None]
        shares = shares * (dropout_draws(seed, heads, queries, keys) >= dropout) / (1 - dropout)
    y = torch.einsum("grqk,kgs->qgrs", torch.unflatten(shares, 0, (k.shape[1], -1)), v)
    return y.flatten(1), scores.logsumexp(-1).T


def _tiles(offsets: Tensor, x: Tensor, window: int) -> Iterator[tuple[slice, slice]]:
    """A few queries at a time, with the keys that they see."""
    for start, stop in _spans(offsets, x):
        for first in range(start, stop, _QUERY_TILE):
            last = min(first + _QUERY_TILE, stop)
            yield (
                slice(first, last),
                slice(max(start, first + 1 - window) if window else start, last),
            )


def _recur(
    x: Tensor,
    step: Tensor,
    rate: Tensor,
    b: Tensor,
    c: Tensor,
    initial: Tensor | None,
    offsets: Tensor,
) -> tuple[Tensor, Tensor]:
    """x and step are [tokens, groups, channels]; b and c are [tokens, groups, state]."""
    tokens = list(zip(x, step, b, c, strict=True))
    shape = (*x.shape[1:], b.shape[2])
    outputs, finals = [x[:0].flatten(1)], []
    for sequence, (start, stop) in enumerate(_spans(offsets, x)):
        state = x.new_zeros(shape) if initial is None else initial[sequence].reshape(shape)
        for x_now, step_now, b_now, c_now in tokens[start:stop]:
            decay = torch.exp(step_now[..., None] * rate)
            state = decay * state + (step_now * x_now)[..., None] * b_now[:, None]
            outputs.append((state * c_now[:, None]).sum(-1).view(1, -1))
        finals.append(state.flatten(0, 1))
    return torch.cat(outputs), torch.stack(finals)


def _step(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias
    return functional.softplus(dt) if softplus else dt


def _spans(offsets: Tensor, x: Tensor) -> list[tuple[int, int]]:
    edges = offsets.tolist()
    if edges[0] != 0 or edges[-1] != len(x) or edges != sorted(edges):
        raise OptionError("offsets must rise from 0 to the number of tokens")
    return list(pairwise(edges))


def _is_float(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()
