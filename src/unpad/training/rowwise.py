"""Norms, gates and RoPE on the CPU: one pass over memory forward, and one backward."""

from typing import Any

import torch
from torch import Tensor

from unpad.training.native import adjacent, call, empty

GATES = "silu", "gelu_tanh"


def rms_norm(x: Tensor, weight: Tensor, group: int, eps: float) -> Tensor:
    """Over each `group` columns. The float32 weight is as wide as x."""
    return _apply(_RmsNorm, adjacent(x), weight.contiguous(), group, eps)


def gate(gates: Tensor, x: Tensor, function: str) -> Tensor:
    """function(gates) * x, for one of GATES."""
    return _apply(_Gate, adjacent(gates), adjacent(x), function)


def rope(x: Tensor, angles: Tensor, head_size: int, start: int) -> Tensor:
    """As ops.Rope, not interleaved. The angles get no gradient."""
    return _apply(_Rope, adjacent(x), adjacent(angles), head_size, start)


def _apply(function: Any, *arguments: Any) -> Tensor:
    y: Tensor = function.apply(*arguments)
    return y


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *options: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.options, y = options, empty(x)
        call("rms_norm", y, x, weight, *options)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dx, dweight = empty(x), empty(weight) if ctx.needs_input_grad[1] else None
        call("rms_norm", dx, x, weight, *ctx.options, adjacent(dy), dweight)
        return dx, dweight, None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, x: Tensor, function: str) -> Tensor:
        ctx.save_for_backward(gates, x)
        ctx.function, y = function, empty(x if x.dtype == torch.float32 else gates)
        call("gate", y, gates, x, function)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gates, x = ctx.saved_tensors
        dgates, dx = empty(gates), empty(x)
        call("gate", dx, gates, x, ctx.function, adjacent(dy), dgates)
        return dgates, dx, None


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, angles: Tensor, *options: int) -> Tensor:
        ctx.save_for_backward(angles)
        ctx.options, y = options, empty(x)
        call("rope", y, x, angles, *options, False)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = empty(dy)
        call("rope", dx, adjacent(dy), *ctx.saved_tensors, *ctx.options, True)
        return dx, None, None, None
