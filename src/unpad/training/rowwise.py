"""Ops on each row, on the CPU: one pass over memory each way, into the arena's memory."""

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


def add(a: Tensor, b: Tensor) -> Tensor:
    """Of one shape, in float32."""
    return _apply(_Add, a, b)


def embed(table: Tensor, ids: Tensor) -> Tensor:
    return _apply(_Embed, table, ids)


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


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        return torch.add(a, b, out=empty(a))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        return dy, dy


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape = table.shape
        return table.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return empty(dy, *ctx.shape).zero_().index_add_(0, ctx.saved_tensors[0], dy), None
