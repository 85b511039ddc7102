"""Norms, gates, RoPE and projections, with a fused matvec for a single row."""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from unpad.backends.torch.context import StepContext
from unpad.backends.torch.kernels import quantised
from unpad.backends.torch.kernels.common import apply, blocks, padded
from unpad.backends.torch.kernels.epilogue import Stage
from unpad.backends.torch.packed import FUSED_ROWS, PackedMatrix
from unpad.graph import ops
from unpad.nn import reference
from unpad.nn.context import Context, DenseMatrix
from unpad.nn.registry import kernel


@triton.jit
def _norm(
    x,
    stride,
    weight,
    bias,
    out,
    eps,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    CENTRED: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    within = tl.arange(0, BLOCK)[None, :]
    column = (tl.program_id(1) * GROUPS + tl.arange(0, GROUPS))[:, None] * GROUP + within
    real = (within < GROUP) & (column < WIDTH)
    y = tl.load(x + row * stride + column, real, 0).to(tl.float32)
    scale = tl.load(weight + column, real, 0)
    if CENTRED:
        y = tl.where(real, y - tl.sum(y, 1)[:, None] / GROUP, 0)
    y = y * tl.rsqrt(tl.sum(y * y, 1)[:, None] / GROUP + eps) * scale
    if bias is not None:
        y += tl.load(bias + column, real, 0)
    tl.store(out + row * WIDTH + column, y, real)


def norm_weights(op: ops.Norm, ctx: Context, width: int) -> tuple[Tensor, Tensor | None]:
    """The scale, with the offset added, and the bias: both as wide as a row."""

    def make() -> tuple[Tensor, Tensor | None]:
        scale = ctx.weight(op.weight) + op.offset if op.weight else ctx.floats([1])
        bias = ctx.weight(op.bias).repeat(width // op.bias.shape[0]) if op.bias else None
        return scale.repeat(width // len(scale)), bias

    return ctx.constant(op, make)


@kernel(ops.Norm, "triton")
def norm(op: ops.Norm, ctx: Context, x: Tensor) -> Tensor:
    (rows, width), out = x.shape, x.new_empty(x.shape)
    block = padded(op.group)
    groups = min(max(1024 // block, 1), padded(width // op.group))
    _norm[rows, blocks(width, groups * op.group)](
        *(x, x.stride(0), *norm_weights(op, ctx, width), out, op.eps),
        *(width, op.group, op.centred, groups, block),
        num_warps=min(max(block // 512, 4), 16),
    )
    return out


@triton.jit
def _activate(
    gate,
    gate_stride,
    x,
    x_stride,
    out,
    WIDTH: tl.constexpr,
    ONE_GATE: tl.constexpr,
    FUNCTION: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = column < WIDTH
    y = tl.load(gate + row * gate_stride + column * (0 if ONE_GATE else 1), real, 0)
    y = apply(y.to(tl.float32), FUNCTION)
    if x is not None:
        y *= tl.load(x + row * x_stride + column, real, 0).to(tl.float32)
    tl.store(out + row * WIDTH + column, y, real)


@kernel(ops.Activation, "triton")
@kernel(ops.Gate, "triton")
def activate(
    op: ops.Activation | ops.Gate | ops.Projection,
    ctx: Context,
    gate: Tensor,
    x: Tensor | None = None,
) -> Tensor:
    wide = gate if x is None else x
    (rows, width), out = wide.shape, wide.new_empty(wide.shape)
    _activate[rows, blocks(width, 1024)](
        gate, gate.stride(0), x, wide.stride(0), out, width, gate.shape[1] == 1, op.function, 1024
    )
    return out


@triton.jit
def _rope(
    x,
    stride,
    angles,
    out,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    START: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real, within = column < WIDTH, column % SIZE - START
    turns = real & (within >= 0) & (within < 2 * HALF)
    if INTERLEAVED:
        low, pair, gap = within % 2 == 0, within // 2, 1
    else:
        low, pair, gap = within < HALF, within % HALF, HALF
    x += row * stride + column
    angles += row * 2 * HALF + pair
    partner = tl.load(x + tl.where(low, gap, -gap), turns, 0).to(tl.float32)
    y = tl.load(x, real, 0).to(tl.float32) * tl.load(angles, turns, 1)
    y += tl.where(low, -partner, partner) * tl.load(angles + HALF, turns, 0)
    tl.store(out + row * WIDTH + column, y, real)


@kernel(ops.Rope, "triton")
def rope(op: ops.Rope, ctx: Context, x: Tensor, angles: Tensor) -> Tensor:
    (rows, width), out = x.shape, x.new_empty(x.shape)
    block = min(padded(width), 1024)
    _rope[rows, blocks(width, block)](
        *(x, x.stride(0), angles, out),
        *(width, op.head_size, op.start, angles.shape[1] // 2, op.interleaved, block),
    )
    return out


@triton.jit
def multiply_row(
    x,
    matrix,
    scale,
    eps,
    rows,
    INPUTS: tl.constexpr,
    UP: tl.constexpr,
    BLOCK_IN: tl.constexpr,
):
    """x times these rows of the matrix, and unless UP is 0, times those UP rows further on.

    With a `scale` the row is RMS-normed, which commutes with the matmul and needs no extra pass.
    """
    weights = matrix + rows.to(tl.int64)[:, None] * INPUTS
    first = tl.zeros((rows.shape[0], BLOCK_IN), tl.float32)
    second = tl.zeros((rows.shape[0], BLOCK_IN), tl.float32)
    squares = tl.zeros((1, BLOCK_IN), tl.float32)
    for start in range(0, INPUTS, BLOCK_IN):
        column = start + tl.arange(0, BLOCK_IN)[None, :]
        real = column < INPUTS
        w = tl.load(weights + column, real, 0, eviction_policy="evict_first")
        if UP > 0:
            u = tl.load(weights + UP * INPUTS + column, real, 0, eviction_policy="evict_first")
        values = tl.load(x + column, real, 0).to(tl.float32)
        if scale is not None:
            squares += values * values
            values *= tl.load(scale + column, real, 0)
        first += w.to(tl.float32) * values
        if UP > 0:
            second += u.to(tl.float32) * values
    factor = 1.0
    if scale is not None:
        factor = tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    return tl.sum(first, 1) * factor, tl.sum(second, 1) * factor


@triton.jit
def _matvec(
    x,
    matrix,
    scale,
    bias,
    residual,
    out,
    eps,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
):
    output = tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    real, rows = output < OUTPUTS, tl.minimum(output, OUTPUTS - 1)
    y, up = multiply_row(x, matrix, scale, eps, rows, INPUTS, OUTPUTS if GATED else 0, BLOCK_IN)
    if bias is not None:
        y += tl.load(bias + output, real, 0).to(tl.float32)
        if GATED:
            up += tl.load(bias + OUTPUTS + output, real, 0).to(tl.float32)
    if FUNCTION is not None:
        y = apply(y, FUNCTION)
    if GATED:
        y *= up
    if residual is not None:
        y += tl.load(residual + output, real, 0).to(tl.float32)
    tl.store(out + output, y, real)


def matvec_shape(inputs: int, gated: bool) -> tuple[int, int]:
    """BLOCK_OUT and BLOCK_IN. With fewer inputs, each program takes more outputs."""
    block_in = min(padded(inputs), 1024)
    return (2048 if gated else 4096) // block_in, block_in


def _fused_norm(op: ops.Projection, ctx: Context, x: Tensor) -> tuple[Tensor, Tensor | None, float]:
    """A matvec's row, scale and eps. It can apply a plain RMS norm itself, and no other."""
    if op.norm and (op.norm.centred or op.norm.bias or op.norm.group != x.shape[1]):
        return norm(op.norm, ctx, x), None, 0.0
    return (
        (x, norm_weights(op.norm, ctx, x.shape[1])[0], op.norm.eps) if op.norm else (x, None, 0.0)
    )


def matvec(
    op: ops.Projection, ctx: Context, weight: Tensor, x: Tensor, residual: Tensor | None
) -> Tensor:
    """A whole projection of one row in one launch, which reads the weights at memory bandwidth."""
    inputs, outputs = x.shape[1], len(weight) // (1 + op.gated)
    x, scale, eps = _fused_norm(op, ctx, x)
    shape, out = matvec_shape(inputs, op.gated), x.new_empty(1, outputs)
    _matvec[blocks(outputs, shape[0]),](
        *(x, weight, scale, reference.merged_bias(op, ctx, x.dtype), residual, out, eps),
        *(outputs, inputs, op.function, op.gated, *shape),
    )
    return out


def _packed_projection(
    op: ops.Projection, ctx: StepContext, matrix: PackedMatrix, x: Tensor, residual: Tensor | None
) -> Tensor:
    outputs, bias = len(matrix) // (1 + op.gated), reference.merged_bias(op, ctx, x.dtype)
    stage = Stage(op.function, op.gated * outputs)
    if len(x) == 1 and matrix.order is None:  # the norm's weights are in the inputs' order
        x, scale, eps = _fused_norm(op, ctx, x)
    else:
        x, scale, eps = norm(op.norm, ctx, x) if op.norm else x, None, 0.0
    if len(x) == 1:
        out = x.new_empty(1, outputs)
        return quantised.matvec(matrix, x, out, bias, stage, residual, scale, eps)
    if len(x) <= FUSED_ROWS:
        out = x.new_empty(len(x), outputs)
        return quantised.matmul(matrix, x, out, ctx.processors, bias, stage, residual)
    y = quantised.matmul_by_tile(matrix, x, bias)
    y = activate(op, ctx, *y.chunk(1 + op.gated, 1)) if op.function else y
    return y if residual is None else y.add_(residual)


@kernel(ops.Projection, "triton")
def projection(
    op: ops.Projection, ctx: StepContext, x: Tensor, residual: Tensor | None = None
) -> Tensor:
    """Dense matmuls of several rows are left to cuBLAS."""
    if isinstance(matrix := ctx.matrix(*op.weights), PackedMatrix):
        return _packed_projection(op, ctx, matrix, x, residual)
    if not isinstance(matrix, DenseMatrix):
        return reference.projection(op, ctx, x, residual)
    if len(x) == 1:
        return matvec(op, ctx, matrix.weight, x, residual)
    x, bias = norm(op.norm, ctx, x) if op.norm else x, reference.merged_bias(op, ctx, x.dtype)
    if op.in_place and residual is not None and bias is None and not op.function:
        return residual.addmm_(x, matrix.weight.T)
    y = functional.linear(x, matrix.weight, bias)
    y = activate(op, ctx, *y.chunk(1 + op.gated, 1)) if op.function else y
    return y if residual is None else y.add_(residual)
