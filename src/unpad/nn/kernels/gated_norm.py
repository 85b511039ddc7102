"""RMS norm of x * silu(gate). A program holds one group of columns of a few rows."""

import triton
import triton.language as tl
from torch import Tensor

from unpad.nn.kernels import common
from unpad.nn.kernels.common import kernel, read, sigmoid, silu_grad, write

_TILE = 2048  # elements that a program takes at once, unless a group is wider
_ROW_PROGRAMS = 512  # programs over the rows in backward, each with its own sum for the weight


@kernel
def _normalise(
    tokens, x, x_stride, gate, gate_stride, weight, y, width, group, eps,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * group + tl.arange(0, BLOCK)
    stop = (tl.program_id(1) + 1) * group
    gates = read(gate, gate_stride, rows, rows < tokens, columns, stop)
    gated = read(x, x_stride, rows, rows < tokens, columns, stop) * gates * sigmoid(gates)
    scale = tl.rsqrt(tl.sum(gated * gated, 1) / group + eps)
    weights = tl.load(weight + columns, columns < stop, 0.0).to(tl.float32)
    write(y, width, rows, rows < tokens, columns, stop, gated * scale[:, None] * weights[None, :])


@kernel
def _backward(
    tokens, x, x_stride, gate, gate_stride, dy, dy_stride, weight, dx, dgate, sums, width, group,
    eps, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * group + tl.arange(0, BLOCK)
    stop = (tl.program_id(1) + 1) * group
    weights = tl.load(weight + columns, columns < stop, 0.0).to(tl.float32)[None, :]
    dweight = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(program * ROWS, tokens, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS).to(tl.int64)
        live = rows < tokens
        inputs = read(x, x_stride, rows, live, columns, stop)
        gates = read(gate, gate_stride, rows, live, columns, stop)
        grad = read(dy, dy_stride, rows, live, columns, stop)
        sig = sigmoid(gates)
        gated = inputs * gates * sig
        scale = tl.rsqrt(tl.where(live, tl.sum(gated * gated, 1) / group + eps, 1.0))[:, None]
        normed = gated * scale
        dweight += grad * normed
        grad *= weights
        grad = (grad - normed * (tl.sum(grad * normed, 1) / group)[:, None]) * scale
        write(dx, width, rows, live, columns, stop, grad * gates * sig)
        write(dgate, width, rows, live, columns, stop, grad * inputs * silu_grad(gates, sig))
    tl.store(sums + program * width + columns, tl.sum(dweight, 0), columns < stop)


def _tile(group: int) -> dict[str, int]:
    block = common.block(group)
    warps = common.block(block // 256, 4, 16)
    return {"ROWS": max(_TILE // block, 1), "BLOCK": block, "num_warps": warps}


def forward(x: Tensor, gate: Tensor, weight: Tensor, group: int, eps: float) -> Tensor:
    (tokens, width), y, tile = x.shape, common.like(x), _tile(group)
    _normalise[triton.cdiv(tokens, tile["ROWS"]), width // group](
        tokens, *common.strided(x, gate), common.dense(weight), y, width, group, eps, **tile
    )
    return y


def backward(
    dy: Tensor, x: Tensor, gate: Tensor, weight: Tensor, group: int, eps: float
) -> list[Tensor]:
    (tokens, width), tile = x.shape, _tile(group)
    programs = min(triton.cdiv(tokens, tile["ROWS"]), _ROW_PROGRAMS)
    dx, dgate, sums = common.like(x), common.like(gate), common.floats(x, programs, width)
    _backward[programs, width // group](
        tokens, *common.strided(x, gate, dy), common.dense(weight), dx, dgate, sums, width, group,
        eps, **tile,
    )  # fmt: skip
    return [dx, dgate, sums.sum(0).to(weight.dtype)]
