"""The arithmetic of the sequence ops, in plain torch. `packed.py` gives the shapes.

It serves reference.py, and the operators of `ops.py` on devices that have no kernel. The scans go
token by token and their backward keeps every state, so they are slow and large.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from unpad.errors import OptionError

_QUERY_TILE = 128

# One for each sequence; None starts all from zeros. In a forest they are the parents: a number
# stands for that segment's final state, and -1 for zeros.
States = Tensor | Sequence[Tensor | int] | None
Rows = slice | Tensor
Step = Callable[..., tuple[Tensor, Tensor]]  # (state, *inputs) -> (y, the next state)


def in_float32(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls one of this file's functions in f32, whatever the dtypes and autocast."""
    with torch.autocast(arguments[0].device.type, enabled=False):
        return function(*(x.float() if is_float(x) else x for x in arguments))


def gradients(
    function: Callable[..., Any], upstream: Sequence[Tensor | None], *arguments: Any
) -> list[Tensor]:
    """The gradient of each floating-point argument. Outputs with no upstream are left out."""
    places = [place for place, x in enumerate(arguments) if is_float(x)]

    def call(*tensors: Tensor) -> list[Tensor]:
        given = dict(zip(places, tensors, strict=True))
        results = in_float32(function, *(given.get(place, x) for place, x in enumerate(arguments)))
        results = results if isinstance(results, tuple) else (results,)
        return [y for y, grad in zip(results, upstream, strict=True) if grad is not None]

    pull_back = torch.func.vjp(call, *(arguments[place] for place in places))[1]
    found = pull_back([grad.float() for grad in upstream if grad is not None])
    return [grad.clone(memory_format=torch.contiguous_format) for grad in found]


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    silu: bool,
    parents: Tensor | None = None,
) -> Tensor:
    y = convolve(x, weight, bias, checked_parents(parents, offsets), offsets)[0]
    return functional.silu(y) if silu else y


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, initial: States, offsets: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The state is a sequence's last taps - 1 inputs."""

    def sequence(state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([state, x])
        first, *rest = (inputs[tap : tap + len(x)] * w for tap, w in enumerate(weight.T))
        return sum(rest, first), inputs[len(x) :]

    y, finals = each_sequence(sequence, (weight.shape[1] - 1, x.shape[1]), initial, offsets, x)
    return y if bias is None else y + bias, finals


def selective_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor | None,
    dt_bias: Tensor | None,
    gate: Tensor | None,
    initial: States,
    offsets: Tensor,
    softplus: bool = True,
) -> tuple[Tensor, list[Tensor]]:
    """Mamba's scan is Mamba-2's with one column in each head, and a rate for each state element."""
    y, finals = mamba2_scan(x, dt, a, b, c, skip, dt_bias, initial, offsets, softplus=softplus)
    return y if gate is None else y * functional.silu(gate), finals


def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor | None,
    dt_bias: Tensor | None,
    initial: States,
    offsets: Tensor,
    groups: int = 1,
    dt_min: float = -torch.inf,
    dt_max: float = torch.inf,
    softplus: bool = True,
) -> tuple[Tensor, list[Tensor]]:
    shape = groups, len(a) // groups, x.shape[1] // len(a), b.shape[1] // groups
    rates = a.reshape(*shape[:2], 1, -1)

    def token(state: Tensor, x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        state = torch.exp(dt * rates) * state + dt * x * b
        return (state * c).sum(-1), state

    dt = torch.unflatten(_time_step(dt, dt_bias, softplus), 1, (groups, -1, 1, 1))
    b, c = (torch.unflatten(part, 1, (groups, 1, 1, -1)) for part in (b, c))
    rows = torch.unflatten(x, 1, (*shape[:3], 1)), dt.clamp(dt_min, dt_max), b, c
    y, finals = each_sequence(by_token(token), shape, initial, offsets, *rows)
    y = y if skip is None else y + skip.repeat_interleave(shape[2]) * x
    return y, [state.flatten(0, 2) for state in finals]


def gated_delta_rule(
    v: Tensor,
    q: Tensor,
    k: Tensor,
    dt: Tensor,
    a: Tensor,
    beta: Tensor,
    dt_bias: Tensor | None,
    initial: States,
    offsets: Tensor,
    key_size: int,
    tiled: bool,
) -> tuple[Tensor, list[Tensor]]:
    def token(state: Tensor, *row: Tensor) -> tuple[Tensor, Tensor]:
        v, q, k, decay, beta = row
        state = decay * state
        state = torch.addcmul(state, k.mT, beta * (v - k @ state))
        return q @ state, state

    heads, key_heads = torch.arange(len(a), device=v.device), k.shape[1] // key_size
    key_head = heads % key_heads if tiled else heads // (len(a) // key_heads)
    q, k = (torch.unflatten(x, 1, (-1, 1, key_size))[:, key_head] for x in (q, k))
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    decay, beta = (
        x[..., None, None] for x in ((a * _time_step(dt, dt_bias)).exp(), beta.sigmoid())
    )
    rows = torch.unflatten(v, 1, (len(a), 1, -1)), q, k, decay, beta
    shape = len(a), key_size, v.shape[1] // len(a)
    y, finals = each_sequence(by_token(token), shape, initial, offsets, *rows)
    return y * key_size**-0.5, [state.flatten(0, 1) for state in finals]


def each_sequence(
    step: Step, shape: tuple[int, ...], initial: States, offsets: Tensor, *inputs: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Runs `step` on each sequence's rows. Gives y, as wide as the first input, and final states.

    Sequences after the last initial state are padding, and their output is zero.
    """
    spans, zeros, outputs, stop = _spans(offsets, inputs[0]), inputs[0].new_zeros(shape), [], 0
    states = [zeros] * len(spans) if initial is None else initial
    finals: list[Tensor] = []
    for state, (start, stop) in zip(states, spans, strict=False):
        if isinstance(state, int):
            state = finals[state] if state >= 0 else zeros
        y, final = step(state.reshape(shape), *(x[start:stop] for x in inputs))
        outputs.append(y)
        finals.append(final)
    return torch.cat([*outputs, torch.zeros_like(inputs[0][stop:]).flatten(1)]), finals


def checked_parents(parents: Tensor | None, offsets: Tensor) -> list[int]:
    """Each segment's parent, or -1. Without `parents`, every segment is a root."""
    if parents is None:
        return [-1] * (len(offsets) - 1)
    if parents.shape != (len(offsets) - 1,):
        raise OptionError(f"parents must have one entry for each of {len(offsets) - 1} segments")
    found, path = parents.tolist(), [-1]
    for segment, parent in enumerate(found):
        while path and path[-1] != parent:
            path.pop()
        if not path:
            raise OptionError(
                f"parents[{segment}] is {parent}: segments must be in depth-first order, so each "
                "parent is -1, the segment before, or one of its ancestors"
            )
        path.append(segment)
    return found


def previous_rows(offsets: Tensor, parents: Tensor, tokens: int) -> Tensor:
    """The row before each row in its sequences, or 0 where there is none."""

    def shift(last: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        joined = torch.cat([last, rows])
        return joined[:-1], joined[-1:]

    rows, initial = torch.arange(tokens)[:, None], checked_parents(parents, offsets)
    return each_sequence(shift, (1, 1), initial, offsets, rows)[0][:, 0].to(offsets.device)


def by_token(step: Step) -> Step:
    """Turns a step for one token into a step for a sequence."""

    def sequence(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        outputs = [inputs[0][:0].flatten(1)]
        for row in zip(*inputs, strict=True):
            y, state = step(state, *row)
            outputs.append(y.reshape(1, -1))
        return torch.cat(outputs), state

    return sequence


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, group: int, eps: float) -> Tensor:
    gated = torch.unflatten(x * functional.silu(gate), 1, (-1, group))
    return (gated * torch.rsqrt(gated.square().mean(-1, keepdim=True) + eps)).flatten(1) * weight


def attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, *options: Any, causal: bool = True
) -> list[Tensor]:
    """The result, and the log-sum-exp of each head's scores.

    The options are `_attend_tile`'s up to `dropout`, and then, for a forest, its parents.
    """
    y = q.new_empty(len(q), q.shape[1] // k.shape[1] * v.shape[1])
    log_sums = q.new_empty(len(q), q.shape[1] // options[2])
    for rows, seen in _tiles(offsets, q, options[4], *options[6:], causal=causal):
        tile = q[rows], k[seen], v[seen], rows, seen
        y[rows], log_sums[rows] = _attend_tile(*tile, *options[:6], causal=causal)
    return [y, log_sums]


def attention_backward(dy: Tensor, y: Tensor, log_sums: Tensor, *arguments: Any) -> list[Tensor]:
    """As in flash attention, the probabilities are exp(score - log_sums), whatever their sum."""
    q, k, v, offsets, *options = arguments
    deltas = torch.unflatten(dy * y, 1, (log_sums.shape[1], -1)).sum(2)

    def tile(q: Tensor, k: Tensor, v: Tensor, rows: slice, seen: Rows) -> tuple[Tensor, Tensor]:
        part, own_sums = _attend_tile(q, k, v, rows, seen, *options[:6])
        totals = (own_sums - log_sums[rows]).exp()
        return scale_heads(part, totals), totals

    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    for rows, seen in _tiles(offsets, q, options[4], *options[6:]):
        parts = gradients(tile, (dy[rows], -deltas[rows]), q[rows], k[seen], v[seen], rows, seen)
        dq[rows] = parts[0]
        dk[seen] += parts[1]
        dv[seen] += parts[2]
    return [dq, dk, dv]


def add_sinks(y: Tensor, log_sums: Tensor, sinks: Tensor) -> Tensor:
    """Attention's result if each head's softmax also had its sink as a score, with no value."""
    return scale_heads(y, (log_sums - sinks).sigmoid())


def scale_heads(x: Tensor, factors: Tensor) -> Tensor:
    return (torch.unflatten(x, 1, (factors.shape[1], -1)) * factors[..., None]).flatten(1)


def dropout_draws(seed: Tensor, heads: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """A number in [0, 1) for each head, query row and key row: a hash, so no mask is stored."""

    def mix(bits: Tensor) -> Tensor:
        bits = bits & 0xFFFFFFFF
        for factor in (0x21F0AAAD, 0x735A2D97):
            bits = (bits ^ bits >> 15) * factor & 0xFFFFFFFF
        return bits ^ bits >> 15

    return (mix(mix(mix(seed + heads) + queries) ^ keys * 0x9E3779B1) >> 8) / (1 << 24)


def attend(
    q: Tensor,
    keys: Iterable[Tensor],
    values: Iterable[Tensor],
    distance: Tensor,
    masked: Tensor | None,
    scale: float,
    slopes: Tensor | None,
    kept: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention of q [queries, KV heads, group, size] over blocks of [KV heads, keys, size].

    `distance` [queries, keys] is query position minus key position. `kept` scales the
    probabilities, for dropout. `bias` is [heads, distances], as ops.RelativeBias orders them.
    Returns [queries, columns], and the scores [heads, queries, keys].
    """
    by_head = q.permute(1, 2, 0, 3).flatten(1, 2)
    blocks = [by_head @ block.mT for block in keys]
    scores = torch.cat(blocks, -1).view(-1, *distance.shape) * scale
    scores = scores if slopes is None else scores - slopes[:, None, None] * distance.abs()
    if bias is not None:
        reach = bias.shape[1] // 2
        scores = scores + bias[:, reach - distance.clamp(-reach, reach)]
    scores = scores if masked is None else scores.masked_fill_(masked, -torch.inf)
    probs = scores.softmax(-1) if kept is None else scores.softmax(-1) * kept
    parts = probs.view(*by_head.shape[:2], -1).split(blocks[0].shape[-1], -1)
    y = reduce(torch.add, map(torch.bmm, parts, values))
    return y.view(-1, len(q), y.shape[-1]).transpose(0, 1).flatten(1), scores


def causal_mask(distance: Tensor, window: int | None) -> Tensor:
    return (distance < 0) | (distance >= window) if window else distance < 0


def _attend_tile(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rows: slice,
    seen: Rows,
    slopes: Tensor | None,
    seed: Tensor | None,
    head_size: int,
    scale: float,
    window: int,
    dropout: float,
    *,
    causal: bool = True,
) -> tuple[Tensor, Tensor]:
    queries, keys = (_numbers(x, q.device) for x in (rows, seen))
    distance, kept = queries[:, None] - keys, None
    if isinstance(seen, Tensor):  # a path through a forest, which ends with the queries
        path = torch.arange(len(keys), device=q.device)
        distance = path[-len(queries) :, None] - path
    if seed is not None:
        heads = torch.arange(q.shape[1] // head_size, device=q.device)[:, None, None]
        kept = (dropout_draws(seed, heads, queries[:, None], keys) >= dropout) / (1 - dropout)
    kv_heads = k.shape[1] // head_size
    k, v = (torch.unflatten(x, 1, (kv_heads, -1)).transpose(0, 1) for x in (k, v))
    q = torch.unflatten(q, 1, (kv_heads, -1, head_size))
    masked = causal_mask(distance, window) if causal else None
    y, scores = attend(q, [k], [v], distance, masked, scale, slopes, kept)
    return y, scores.logsumexp(-1).T


def _tiles(
    offsets: Tensor, x: Tensor, window: int, parents: Tensor | None = None, *, causal: bool = True
) -> Iterator[tuple[slice, Rows]]:
    """A few queries at a time, with the keys that they see."""
    spans, parent_of = _spans(offsets, x), checked_parents(parents, offsets)
    for (start, stop), ancestor in zip(spans, parent_of, strict=True):
        earlier: list[Tensor] = []
        while ancestor >= 0:
            earlier.insert(0, torch.arange(*spans[ancestor], device=x.device))
            ancestor = parent_of[ancestor]
        for first in range(start, stop, _QUERY_TILE):
            last = min(first + _QUERY_TILE, stop)
            seen = slice(max(start, first + 1 - window) if window else start, last)
            if earlier:
                path = torch.cat([*earlier, torch.arange(start, last, device=x.device)])
                yield slice(first, last), path[first + 1 - window - last :] if window else path
            else:
                yield slice(first, last), seen if causal else slice(start, stop)


def _numbers(rows: Rows, device: torch.device) -> Tensor:
    return rows if isinstance(rows, Tensor) else torch.arange(rows.start, rows.stop, device=device)


def _time_step(dt: Tensor, bias: Tensor | None, softplus: bool = True) -> Tensor:
    dt = dt if bias is None else dt + bias
    return functional.softplus(dt) if softplus else dt


def _spans(offsets: Tensor, x: Tensor) -> list[tuple[int, int]]:
    edges = offsets.tolist()
    if edges[0] != 0 or edges[-1] != len(x) or edges != sorted(edges):
        raise OptionError("offsets must rise from 0 to the number of tokens")
    return list(pairwise(edges))


def is_float(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()
