"""`selective_scan_fn` of mamba-ssm and `causal_conv1d_fn` of causal-conv1d, with boundaries.

They take [batch, channels, length]. A transposed view of [batch, length, channels] is not copied.
"""

from typing import Any

import torch
from torch import Tensor

from unpad.errors import OptionError, UnsupportedError
from unpad.nn import packed
from unpad.nn.boundaries import to_cu_seqlens


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    *,
    position_ids: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """weight is [channels, taps]. States are [sequences, channels, taps - 1]."""
    if activation not in (None, "silu", "swish"):
        raise UnsupportedError(f"activation must be None, 'silu' or 'swish', not {activation!r}")
    rows, offsets = _rows("x", x, x), _offsets(x, position_ids, cu_seqlens, seq_idx)
    y = packed.causal_conv(
        rows, weight, bias, offsets, silu=bool(activation), history=initial_states
    )
    if not return_final_states:
        return _channels_first(x, y)
    final = packed.last_inputs(rows, offsets, weight.shape[1] - 1, initial_states)
    if final_states_out is None:
        return _channels_first(x, y), final
    if final_states_out.shape != final.shape:
        raise OptionError(f"final_states_out must have shape {list(final.shape)}")
    return _channels_first(x, y), final_states_out.copy_(final)


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    position_ids: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """A is [channels, N]; B and C are [batch, N, length] or [batch, groups, N, length].

    The last state is [sequences, channels, N].
    """
    if A.is_complex() or B.dim() == 2 or C.dim() == 2:
        raise UnsupportedError("A must be real, and B and C must vary with the token")
    x, offsets = _rows("u", u, u), _offsets(u, position_ids, cu_seqlens, seq_idx)
    dt, gate = _rows("delta", delta, u), None if z is None else _rows("z", z, u)
    bs, cs = (part.unbind(1) if part.dim() == 4 else (part,) for part in (B, C))
    groups = max(len(bs), len(cs))
    if not (bs and cs) or groups % len(bs) or groups % len(cs) or u.shape[1] % groups:
        raise OptionError("the groups of B and C must divide each other and the channels")

    def part(tensor: Tensor | None, dim: int, group: int) -> Any:
        return tensor if tensor is None or groups == 1 else tensor.tensor_split(groups, dim)[group]

    results = [
        packed.selective_scan(
            part(x, 1, group),
            part(dt, 1, group),
            part(A, 0, group),
            _rows("B", bs[group * len(bs) // groups], u),
            _rows("C", cs[group * len(cs) // groups], u),
            part(D, 0, group),
            offsets,
            dt_bias=part(delta_bias, 0, group),
            gate=part(gate, 1, group),
            softplus=delta_softplus,
            return_state=True,
        )
        for group in range(groups)
    ]
    y = _channels_first(u, _concat([y for y, _ in results]))
    return (y, _concat([state for _, state in results])) if return_last_state else y


def _offsets(
    x: Tensor, position_ids: Tensor | None, cu_seqlens: Tensor | None, seq_idx: Tensor | None
) -> Tensor:
    forms = {"position_ids": position_ids, "cu_seqlens": cu_seqlens, "seq_idx": seq_idx}
    return to_cu_seqlens(x.shape[0], x.shape[2], **forms, device=x.device)


def _rows(name: str, x: Tensor, first: Tensor) -> Tensor:
    if x.dim() != 3 or (x.shape[0], x.shape[2]) != (first.shape[0], first.shape[2]):
        raise OptionError(f"{name} must be [batch, channels, length], not {list(x.shape)}")
    return x.transpose(1, 2).flatten(0, 1)


def _channels_first(x: Tensor, rows: Tensor) -> Tensor:
    return rows.view(x.shape[0], x.shape[2], x.shape[1]).transpose(1, 2)


def _concat(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
