"""Sequence ops over a ragged batch: sequences laid end to end, as tokens x columns.

`offsets` is an integer tensor [sequences + 1] that rises from 0 to the number of tokens. No value
or gradient crosses a boundary. Arguments may have any float dtype and may be column
slices of a wider tensor. Sums run in f32, and a result has the dtype of x, or of v in
`gated_delta_rule` and of q in `attention`.

With `parents`, an integer tensor [segments], the batch is a forest of shared prefixes. `offsets`
then delimits segments, and segment s continues segment `parents[s]`, or starts a sequence if that
is -1. Each row gets the result that it would get in a sequence of its ancestors and itself, and the
sum of its gradients in all the sequences through it. Segments are in depth-first order: a parent is
the segment before or one of its ancestors. A forest takes and returns no states.
"""

import math
from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor

from unpad.errors import OptionError
from unpad.nn import cpu, cuda, ops  # noqa: F401  (each device registers its kernels)
from unpad.nn.boundaries import to_device


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    *,
    silu: bool = True,
    history: Tensor | None = None,
    parents: Tensor | None = None,
) -> Tensor:
    """Depthwise convolution of x [T, D] by weight [D, taps]; the last tap is the current token's.

    `history` [sequences, D, at least taps - 1] holds the inputs before each sequence, oldest first.
    """
    tokens, width = _expect("x", x, x, None, None)
    taps = _expect("weight", weight, x, width, None)[1]
    _expect("bias", bias, x, width)
    offsets = _offsets(offsets, x)
    _require(taps > 0, "weight needs at least one tap")
    parents = _parents(parents, offsets, history is not None)
    if history is None or taps == 1:
        return ops.causal_conv(x, weight, bias, offsets, silu, parents)  # type: ignore[no-any-return]

    sequences, lead = offsets.shape[0] - 1, taps - 1
    known = _expect("history", history, x, sequences, width, None)[2]
    _require(known >= lead, "history is shorter than the convolution reaches")
    # Prepend each sequence's history, convolve, and drop the history's outputs.
    longer = offsets + lead * torch.arange(sequences + 1, device=x.device, dtype=torch.int32)
    rows = torch.arange(tokens, device=x.device)
    rows = rows + lead * torch.searchsorted(offsets[:-1], rows, right=True)
    lead_rows = (longer[:-1, None] + torch.arange(lead, device=x.device)).flatten()
    joined = x.new_zeros(tokens + sequences * lead, width)
    joined[rows] = x
    joined[lead_rows] = history[..., -lead:].transpose(1, 2).flatten(0, 1).to(x.dtype)
    return ops.causal_conv(joined, weight, bias, longer, silu)[rows]  # type: ignore[no-any-return]


def last_inputs(x: Tensor, offsets: Tensor, count: int, history: Tensor | None = None) -> Tensor:
    """The convolution's state [sequences, D, count]: each sequence's last rows of x [T, D].

    A shorter sequence is preceded by the end of its `history`, or by zeros.
    """
    offsets = _offsets(offsets, x).long()
    positions = offsets.diff()[:, None] + torch.arange(-count, 0, device=x.device)
    rows = (offsets[:-1, None] + positions).clamp(0, max(x.shape[0] - 1, 0))
    latest = (x if x.shape[0] else x.new_zeros(1, x.shape[1]))[rows].transpose(1, 2)
    inside = positions[:, None] >= 0
    if history is None:
        return torch.where(inside, latest, 0)
    known = _expect("history", history, x, offsets.shape[0] - 1, x.shape[1], None)[2]
    _require(known >= count, "history is shorter than the state")
    earlier = (known + positions).clamp(max=known - 1)[:, None].expand_as(latest)
    return torch.where(inside, latest, history.gather(2, earlier).to(x.dtype))


# fmt: off
@overload
def selective_scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor | None, offsets: Tensor, *,
    dt_bias: Tensor | None = ..., gate: Tensor | None = ..., softplus: bool = ...,
    initial_state: Tensor | None = ..., return_state: Literal[False] = ...,
    parents: Tensor | None = ...,
) -> Tensor: ...
@overload
def selective_scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor | None, offsets: Tensor, *,
    dt_bias: Tensor | None = ..., gate: Tensor | None = ..., softplus: bool = ...,
    initial_state: Tensor | None = ..., return_state: Literal[True],
) -> tuple[Tensor, Tensor]: ...
# fmt: on
def selective_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor | None,
    offsets: Tensor,
    *,
    dt_bias: Tensor | None = None,
    gate: Tensor | None = None,
    softplus: bool = True,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    parents: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Mamba's scan. With step = softplus(dt + dt_bias), for each token:

        state = exp(step * a) * state + step * x * b
        y = (sum(state * c) + skip * x) * silu(gate)

    x, dt and gate are [T, D]; a is [D, N], already -exp(A_log); b and c are [T, N]; skip and
    dt_bias are [D]. The initial and the returned final state are [sequences, D, N].
    """
    tokens, width = _expect("x", x, x, None, None)
    size = _expect("a", a, x, width, None)[1]
    offsets = _offsets(offsets, x)
    _expect("dt", dt, x, tokens, width)
    _expect("gate", gate, x, tokens, width)
    _expect("b", b, x, tokens, size)
    _expect("c", c, x, tokens, size)
    _expect("skip", skip, x, width)
    _expect("dt_bias", dt_bias, x, width)
    _expect("initial_state", initial_state, x, offsets.shape[0] - 1, width, size)
    parents = _parents(parents, offsets, return_state or initial_state is not None)
    y: Tensor
    y, state = ops.selective_scan(
        x, dt, a, b, c, skip, dt_bias, gate, initial_state, offsets, softplus, return_state, parents
    )
    return (y, state) if return_state else y


# fmt: off
@overload
def mamba2_scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor | None, offsets: Tensor, *,
    groups: int = ..., dt_bias: Tensor | None = ..., dt_limits: Sequence[float] = ...,
    softplus: bool = ..., initial_state: Tensor | None = ..., return_state: Literal[False] = ...,
    parents: Tensor | None = ...,
) -> Tensor: ...
@overload
def mamba2_scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor | None, offsets: Tensor, *,
    groups: int = ..., dt_bias: Tensor | None = ..., dt_limits: Sequence[float] = ...,
    softplus: bool = ..., initial_state: Tensor | None = ..., return_state: Literal[True],
) -> tuple[Tensor, Tensor]: ...
# fmt: on
def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor | None,
    offsets: Tensor,
    *,
    groups: int = 1,
    dt_bias: Tensor | None = None,
    dt_limits: Sequence[float] = (0.0, math.inf),
    softplus: bool = True,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    parents: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Mamba-2's scan: `selective_scan` with one step, clamped to `dt_limits`, and decay per head.

    x is [T, H * P]; dt is [T, H]; a, skip and dt_bias are [H]; b and c are [T, groups * N], each
    group shared by H / groups adjacent heads. States are [sequences, H * P, N].
    """
    tokens, width = _expect("x", x, x, None, None)
    heads = _expect("a", a, x, None)[0]
    columns = _expect("b", b, x, tokens, None)[1]
    offsets = _offsets(offsets, x)
    _require(heads > 0 and width % heads == 0, "the heads must divide the columns of x")
    _require(
        groups > 0 and heads % groups == 0 and columns % groups == 0,
        "groups must divide the heads and the columns of b",
    )
    _require(len(dt_limits) == 2 and dt_limits[0] <= dt_limits[1], "dt_limits must be (low, high)")
    _expect("dt", dt, x, tokens, heads)
    _expect("c", c, x, tokens, columns)
    _expect("skip", skip, x, heads)
    _expect("dt_bias", dt_bias, x, heads)
    _expect("initial_state", initial_state, x, offsets.shape[0] - 1, width, columns // groups)
    parents = _parents(parents, offsets, return_state or initial_state is not None)
    options = groups, float(dt_limits[0]), float(dt_limits[1]), softplus, return_state, parents
    y: Tensor
    y, state = ops.mamba2_scan(x, dt, a, b, c, skip, dt_bias, initial_state, offsets, *options)
    return (y, state) if return_state else y


# fmt: off
@overload
def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, dt: Tensor, a: Tensor, beta: Tensor, offsets: Tensor, *,
    key_size: int, dt_bias: Tensor | None = ..., tiled: bool = ...,
    initial_state: Tensor | None = ..., return_state: Literal[False] = ...,
    parents: Tensor | None = ...,
) -> Tensor: ...
@overload
def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, dt: Tensor, a: Tensor, beta: Tensor, offsets: Tensor, *,
    key_size: int, dt_bias: Tensor | None = ..., tiled: bool = ...,
    initial_state: Tensor | None = ..., return_state: Literal[True],
) -> tuple[Tensor, Tensor]: ...
# fmt: on
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dt: Tensor,
    a: Tensor,
    beta: Tensor,
    offsets: Tensor,
    *,
    key_size: int,
    dt_bias: Tensor | None = None,
    tiled: bool = False,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    parents: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Gated DeltaNet's scan. With each head of q and k scaled to length 1, for each token:

        state = exp(softplus(dt + dt_bias) * a) * state
        state = state + outer(k, sigmoid(beta) * (v - k @ state))
        y = q @ state / sqrt(key_size)

    v and y are [T, H * V]; dt and beta are [T, H]; a, already -exp(A_log), and dt_bias are [H].
    q and k are [T, G * key_size], each head shared by H / G adjacent heads of v, or with `tiled`
    by every G-th. States are [sequences, H * key_size, V].
    """
    tokens, width = _expect("v", v, v, None, None)
    heads = _expect("a", a, v, None)[0]
    columns = _expect("k", k, v, tokens, None)[1]
    offsets = _offsets(offsets, v)
    _require(heads > 0 and width % heads == 0, "the heads must divide the columns of v")
    _require(
        0 < key_size <= columns and columns % key_size == 0 and heads % (columns // key_size) == 0,
        "key_size must divide the columns of k, and the heads of k those of v",
    )
    _expect("q", q, v, tokens, columns)
    _expect("dt", dt, v, tokens, heads)
    _expect("beta", beta, v, tokens, heads)
    _expect("dt_bias", dt_bias, v, heads)
    state_shape = offsets.shape[0] - 1, heads * key_size, width // heads
    _expect("initial_state", initial_state, v, *state_shape)
    parents = _parents(parents, offsets, return_state or initial_state is not None)
    options = key_size, tiled, return_state, parents
    y: Tensor
    y, state = ops.gated_delta_rule(v, q, k, dt, a, beta, dt_bias, initial_state, offsets, *options)
    return (y, state) if return_state else y


head_scan, delta_scan = mamba2_scan, gated_delta_rule  # the released names


def gated_norm(
    x: Tensor, gate: Tensor, weight: Tensor, *, group: int | None = None, eps: float = 1e-5
) -> Tensor:
    """RMS norm of x * silu(gate), both [T, D], in groups of `group` columns, times weight [D]."""
    tokens, width = _expect("x", x, x, None, None)
    _expect("gate", gate, x, tokens, width)
    _expect("weight", weight, x, width)
    group = width if group is None else group
    _require(group > 0 and width % group == 0, "group must divide the columns of x")
    return ops.gated_norm(x, gate, weight, group, eps)  # type: ignore[no-any-return]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    *,
    head_size: int,
    scale: float,
    window: int | None = None,
    alibi_slopes: Tensor | Sequence[float] | None = None,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
    parents: Tensor | None = None,
) -> Tensor:
    """Causal attention within each sequence, in memory linear in the tokens.

    q is [T, heads * head_size]; k and v are [T, kv_heads * head_size]. A token sees itself and the
    `window - 1` before it. `alibi_slopes` [heads] are constants: they get no gradient. Dropout
    follows torch's random generator. `sinks` [heads] are scores that join each softmax and have no
    value.
    """
    tokens, width = _expect("q", q, q, None, None)
    kv_width = _expect("k", k, q, tokens, None)[1]
    _expect("v", v, q, tokens, kv_width)
    _require(
        head_size > 0 and kv_width > 0 and kv_width % head_size == 0 and width % kv_width == 0,
        "head_size must divide the columns of k, and those the columns of q",
    )
    _require(window is None or window > 0, "window must be positive")
    _require(0 <= dropout < 1, "dropout must be at least 0 and below 1")
    slopes = None
    if alibi_slopes is not None:
        slopes = to_device(torch.as_tensor(alibi_slopes, dtype=torch.float32).detach(), q.device)
        _expect("alibi_slopes", slopes, q, width // head_size)
    seed = torch.randint(1 << 31, (), device=q.device) if dropout else None
    options = head_size, float(scale), window or 0, float(dropout)
    offsets = _offsets(offsets, q)
    arguments = q, k, v, offsets, slopes, seed, *options, _parents(parents, offsets)
    if sinks is None:
        return ops.attention(*arguments)[0]  # type: ignore[no-any-return]
    _expect("sinks", sinks, q, width // head_size)
    return ops.AttentionWithSinks.apply(sinks.float(), *arguments)  # type: ignore[no-any-return, no-untyped-call]


def _expect(name: str, x: Tensor | None, first: Tensor, *shape: int | None) -> tuple[int, ...]:
    """Checks the tensor and returns its shape. None stands for any size."""
    if x is None:
        return ()
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.device != first.device:
        raise OptionError(f"{name} must be a floating-point tensor on the device of the others")
    sizes = zip(shape, x.shape, strict=False)
    if x.dim() != len(shape) or any(want is not None and want != got for want, got in sizes):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise OptionError(f"{name} must have shape [{wanted}], not {list(x.shape)}")
    return x.shape


def _offsets(offsets: Tensor, x: Tensor) -> Tensor:
    """Reading the values would stall a GPU: CPU kernels check them, and GPU kernels clamp them."""
    _require(
        isinstance(offsets, Tensor)
        and offsets.dtype in (torch.int32, torch.int64)
        and offsets.dim() == 1
        and offsets.shape[0] > 1
        and offsets.device == x.device,
        "offsets must be an int32 or int64 tensor [sequences + 1] on the device of the others",
    )
    return offsets if offsets.dtype == torch.int32 else offsets.clamp(-1, 2**31 - 1).int()


def _parents(parents: Tensor | None, offsets: Tensor, has_states: bool = False) -> Tensor | None:
    """As with the offsets, the kernels check or clamp the values."""
    if parents is None:
        return None
    _require(
        isinstance(parents, Tensor)
        and parents.dtype in (torch.int32, torch.int64)
        and parents.shape == (offsets.shape[0] - 1,)
        and parents.device == offsets.device,
        "parents must be an int32 or int64 tensor [segments] on the device of the others",
    )
    _require(not has_states, "parents cannot be combined with a history or with states")
    return parents if parents.dtype == torch.int32 else parents.clamp(-2, 2**31 - 1).int()


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise OptionError(message)
