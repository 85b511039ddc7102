"""Training's matrix products: which GEMM runs them, and a linear layer with its LoRA adapter."""

from collections.abc import Iterator
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from unpad import machine
from unpad.training import native

_BLOCK_ELEMENTS, _BLOCK_ROWS = 1 << 22, 32  # of a FrozenMatrix, expanded at once

Adapter = tuple[Tensor, Tensor, float]  # LoRA's down, up and scale


class FrozenMatrix(Protocol):
    """A weight that is not trained, and is expanded to float32 only a block of rows at a time."""

    @property
    def shape(self) -> tuple[int, int]:
        """(outputs, inputs)."""

    def rows(self, start: int, stop: int) -> Tensor:
        """`start` is a multiple of 32. The result is not used after the next call."""

    def gather(self, ids: Tensor) -> Tensor:
        """The rows of these indices, in a new tensor."""


@cache
def has_bf16_matmul() -> bool:
    """Whether torch multiplies bfloat16 with the processor's own instructions, through oneDNN."""
    features = torch.cpu.get_capabilities()
    found = any(features.get(name) for name in ("amx_bf16", "avx512_bf16", "bf16"))
    return found and torch.backends.mkldnn.is_available()


@cache
def beats_blas() -> bool:
    """torch's MKL is slow on AMD's processors. On the others, torch has the maker's own library."""
    features = torch.cpu.get_capabilities()
    return "AMD" in str(features.get("cpu_name")) and machine.instruction_set() != "portable"


def compute_dtype(x: Tensor) -> torch.dtype:
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def multiply(
    a: Tensor, b: Tensor, out: Tensor | None = None, addend: Tensor | None = None, scale: float = 1
) -> Tensor:
    """scale * a b + addend, outside autograd. All have one dtype, and `addend` may be `out`."""
    out = native.empty(a, len(a), b.shape[1]) if out is None else out
    if a.is_cpu and a.dtype == torch.bfloat16 and not has_bf16_matmul():
        # The same exact products and float32 sums. torch would take 10 to 100 times as long.
        wide = None if addend is None else addend.float()
        return out.copy_(multiply(a.float(), b.float(), wide, wide, scale))
    if a.is_cpu and a.dtype == torch.float32 and beats_blas():
        a, b = (x if 1 in x.stride() else x.contiguous() for x in (a, b))
        native.call("multiply", out, a, b, addend, scale)
        return out
    beta, addend = (0, out) if addend is None else (1, addend)
    return torch.addmm(addend, a, b, beta=beta, alpha=scale, out=out)


def project(
    x: Tensor,
    weight: Tensor | FrozenMatrix,
    out: Tensor,
    bias: Tensor | None = None,
    adapter: Adapter | None = None,
) -> Tensor:
    """out = x W' + bias, with the adapter merged into W."""
    for outputs, block in _blocks(weight, x.dtype, adapter):
        addend = None if bias is None else bias[outputs].to(x.dtype).expand(len(x), -1)
        multiply(x, block.T, out[:, outputs], addend)
    return out


def project_back(
    dy: Tensor, weight: Tensor | FrozenMatrix, adapter: Adapter | None = None
) -> Tensor:
    """dy W, with the adapter merged into W."""
    dx = native.empty(dy, len(dy), weight.shape[1])
    for outputs, block in _blocks(weight, dy.dtype, adapter):
        multiply(dy[:, outputs], block, dx, dx if outputs.start else None)
    return dx


def linear(
    x: Tensor, weight: Tensor | FrozenMatrix, bias: Tensor | None, adapter: Adapter | None
) -> Tensor:
    """x W' + bias + scale * x down' up', in autocast's dtype."""
    dtype = compute_dtype(x)
    down, up, scale = adapter or (None, None, 0.0)
    operands = (it.to(dtype) if isinstance(it, Tensor) else it for it in (x, weight, down, up))
    y: Tensor = _Linear.apply(*operands, bias, scale)  # type: ignore[no-untyped-call]
    return y


def _blocks(
    weight: Tensor | FrozenMatrix, dtype: torch.dtype, adapter: Adapter | None
) -> Iterator[tuple[slice, Tensor]]:
    outputs, inputs = weight.shape
    whole = isinstance(weight, Tensor) and adapter is None
    rows = outputs if whole else max(1, _BLOCK_ELEMENTS // inputs // _BLOCK_ROWS) * _BLOCK_ROWS
    for start in range(0, outputs, rows):
        part = slice(start, min(start + rows, outputs))
        block = weight[part] if isinstance(weight, Tensor) else weight.rows(start, part.stop)
        if adapter:
            down, up, scale = adapter
            block = multiply(up[part], down, None, native.adjacent(block), scale)
        yield part, block.to(dtype)


def _merging_pays(x: Tensor) -> bool:
    """Whether adding an adapter to the weight is less work than adding it to x times the weight.

    In bfloat16, the sum would round a small adapter away.
    """
    return x.is_cpu and x.dtype == torch.float32 and x.shape[0] > x.shape[1]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, weight, down, up, bias, ctx.scale = arguments
        merged = (down, up, ctx.scale) if down is not None and _merging_pays(x) else None
        hidden = None if down is None else multiply(x, down.T, scale=ctx.scale)
        y = project(x, weight, native.empty(x, len(x), weight.shape[0]), bias, merged)
        if hidden is not None and not merged:
            multiply(hidden, up.T, y, y)
        dense, ctx.frozen = (weight, None) if isinstance(weight, Tensor) else (None, weight)
        reads_x = ctx.needs_input_grad[1] or down is not None
        ctx.save_for_backward(x if reads_x else None, dense, down, up, hidden)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, dense, down, up, hidden = ctx.saved_tensors
        needs_x, needs_weight, _, _, needs_bias, _ = ctx.needs_input_grad
        dx = ddown = dup = None
        if down is not None:
            dhidden, dup = multiply(dy, up, scale=ctx.scale), multiply(dy.T, hidden)
            ddown = multiply(dhidden.T, x)
        if needs_x:
            merged = (down, up, ctx.scale) if down is not None and _merging_pays(dy) else None
            dx = project_back(dy, ctx.frozen if dense is None else dense, merged)
            if down is not None and not merged:
                multiply(dhidden, down, dx, dx)
        dweight = multiply(dy.T, x) if needs_weight else None
        dbias = dy.sum(0, dtype=torch.float32) if needs_bias else None
        return dx, dweight, ddown, dup, dbias, None
