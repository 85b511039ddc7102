"""Matmuls that read a PackedMatrix as it is, for projections, experts and the LM head.

One row takes `_matvec`, which is built for memory bandwidth. A few rows take `_matmul`, which
decodes for the tensor cores. Many rows unpack a tile of the matrix at a time for cuBLAS.

A thread loads a unit's 16 bytes at once, and neighbouring threads load neighbouring units. The runs
in a unit need not be consecutive columns, so it is x that is gathered to match.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from unpad.backends.torch import embedding
from unpad.backends.torch.context import StepContext
from unpad.backends.torch.kernels.block_types import decode, fp8, small
from unpad.backends.torch.kernels.common import blocks, padded
from unpad.backends.torch.kernels.epilogue import Stage, finish, rows_of
from unpad.backends.torch.packed import (
    FUSED_ROWS,
    LAYOUTS,
    MOST_SPLITS,
    MOST_SUMS,
    RUN,
    TILE_ELEMENTS,
    PackedMatrix,
)
from unpad.checkpoint import dtypes
from unpad.graph import ops
from unpad.graph.sharding import ShardedEmbed
from unpad.nn.registry import kernel

_NO_ACTIVATION = Stage()
_MATVEC_ROWS = 8  # of the matrix, for each thread: that many loads are in flight at once
_BLOCK_OUT = 64


def _arguments(matrix: PackedMatrix) -> tuple[object, ...]:
    """What every kernel here takes first: three arrays, and their format."""
    layout, (_, count, quant_bytes) = LAYOUTS[matrix.dtype], matrix.quants.shape
    sizes = count, _units(matrix) // count, quant_bytes, matrix.headers.shape[2]
    columns = layout.parts, layout.apart, matrix.skipped, matrix.inputs
    codebook = matrix.codebook if len(matrix.codebook) else None
    kind = matrix.dtype
    if form := dtypes.GROUPED.get(kind):
        kind = f"int_{form.scale}" if form.kind == "int" else form.kind
    return matrix.quants, matrix.headers, codebook, kind, *sizes, *columns


def _units(matrix: PackedMatrix) -> int:
    """In a row."""
    return (
        matrix.quants.shape[1]
        * dtypes.BLOCKS[matrix.dtype][0]
        // RUN
        // LAYOUTS[matrix.dtype].parts
    )


@triton.jit
def _reorder(
    x,
    stride,
    order,
    routes,
    out,
    INPUTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    SHARING: tl.constexpr,
    BLOCK: tl.constexpr,
):
    pair, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if routes is not None:
        order += tl.load(routes + pair + pair // ACTIVE * ACTIVE).to(tl.int64) * INPUTS
    values = tl.load(x + pair // SHARING * stride + tl.load(order + column, column < INPUTS, 0))
    tl.store(out + pair * INPUTS + column, values, column < INPUTS)


def _in_order(matrix: PackedMatrix, x: Tensor, routes: Tensor | None = None) -> Tensor:
    """x in the order of the matrix's columns. With `routes`, that makes a row for each pair."""
    if matrix.order is None:
        return x
    rows, active = (len(x), 1) if routes is None else (len(routes), routes.shape[1] // 2)
    out = x.new_empty(rows * active, matrix.inputs)
    _reorder[len(out), blocks(matrix.inputs, 512)](
        x, x.stride(0), matrix.order, routes, out, matrix.inputs, active, len(out) // len(x), 512
    )
    return out


@triton.jit
def locate(
    quants,
    headers,
    rows,
    units,
    BLOCKS: tl.constexpr,
    UNITS: tl.constexpr,
    QUANT_BYTES: tl.constexpr,
    HEADER_BYTES: tl.constexpr,
):
    """The first arguments of `decode`. Units past the row's end repeat its last, with no mask.

    A tile's rows and units share one axis. Given two, Triton may spread a warp over the rows.
    """
    unit = tl.minimum(units, BLOCKS * UNITS - 1).to(tl.uint32)[None, :, None]
    row, block = rows.to(tl.int64)[None, :, None], unit // UNITS
    quants += row * (BLOCKS * QUANT_BYTES) + block * QUANT_BYTES
    headers += row * (BLOCKS * HEADER_BYTES) + block * HEADER_BYTES
    return quants, headers, unit % UNITS


@triton.jit
def columns_of(units, PART: tl.constexpr, PARTS: tl.constexpr, APART: tl.constexpr):
    """[1, units, 1]: where each run starts, counted from the row's first block."""
    runs = units // APART * (APART * PARTS) + PART * APART + units % APART
    return runs[None, :, None] * 16


@triton.jit
def weights_of(levels, scale, offset, TYPE: tl.constexpr):
    """[1, units, 16] in float32, from what `decode` gives."""
    even = tl.join(levels & 255, (levels >> 16) & 255)
    odd = tl.join((levels >> 8) & 255, levels >> 24)
    each = tl.reshape(tl.join(even, odd), levels.shape[0], levels.shape[1], 16)
    if TYPE == "e4m3" or TYPE == "e5m2":
        weights = fp8(each << 24, TYPE) * (2.0**120 if TYPE == "e4m3" else 2.0**112) * scale
    else:
        weights = small(each) * scale + offset
    return weights


@triton.jit
def halves(y, UP: tl.constexpr):
    """With a gate, the last axis alternates between its results and the up projection's."""
    up = y
    if UP > 0:
        y, up = tl.split(tl.reshape(y, y.shape[0], y.shape[1] // 2, 2))
    return y, up


@triton.jit
def tile_rows(expert, index, OUTPUTS: tl.constexpr, UP: tl.constexpr, BLOCK_OUT: tl.constexpr):
    """These of the program's rows of the matrix, in the order of `halves`, and its outputs."""
    EACH: tl.constexpr = 2 if UP > 0 else 1
    first = tl.program_id(0) * (BLOCK_OUT // EACH)
    rows = rows_of(expert, first + index // EACH, OUTPUTS, UP) + index % EACH * UP
    return rows, first + tl.arange(0, BLOCK_OUT // EACH)[None, :]


@triton.jit
def load_word(x, norm, first, squares, INPUTS: tl.constexpr):
    """Four columns for each thread: a wider load would be shared between threads."""
    column = first + tl.arange(0, 4)[None, None, :]
    real = (column >= 0) & (column < INPUTS)
    values = tl.load(x + column, real, 0).to(tl.float32)
    if norm is not None:
        squares += values * values
        values *= tl.load(norm + column, real, 0)
    return values, squares


@triton.jit
def by_byte(a, b, c, d):
    """From the four columns of each word, the four words' columns of each byte."""
    words = tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), 1, a.shape[1], 2, 2, 4)
    even, odd = tl.split(tl.permute(words, 0, 1, 4, 2, 3))
    x0, x2 = tl.split(even)
    x1, x3 = tl.split(odd)
    return x0, x1, x2, x3


@triton.jit
def dot_run(levels, x0, x1, x2, x3, TYPE: tl.constexpr):
    """Each run's levels times x, times 2 ** -59. `x0` has the column of each word's first byte.

    A byte, masked where it lies, reads as a subnormal float that is its level times a power of two.
    So a weight costs one AND and one multiply-add, and no conversion. Subnormals run at full speed.
    """
    if TYPE == "e4m3" or TYPE == "e5m2":
        FACTOR: tl.constexpr = 2.0**61 if TYPE == "e4m3" else 2.0**53
        y = fp8(levels << 24, TYPE) * (x0 * FACTOR)
        y += fp8(levels << 16, TYPE) * (x1 * FACTOR)
        y += fp8(levels << 8, TYPE) * (x2 * FACTOR)
        y += fp8(levels, TYPE) * (x3 * FACTOR)
    else:
        y = (levels & 0xFF).to(tl.float32, bitcast=True) * (x0 * 2.0**90)
        y += (levels & 0xFF00).to(tl.float32, bitcast=True) * (x1 * 2.0**82)
        y += (levels & 0xFF0000).to(tl.float32, bitcast=True) * (x2 * 2.0**74)
        y += (levels >> 24).to(tl.float32, bitcast=True) * (x3 * 2.0**90)
    return tl.sum(y, 2, keep_dims=True)


# Headers of unknown alignment are loaded by the threads that use them, not in wider vectors.
@triton.jit(do_not_specialize_on_alignment=["headers"])
def _matvec(
    quants,
    headers,
    codebook,
    TYPE: tl.constexpr,
    BLOCKS: tl.constexpr,
    UNITS: tl.constexpr,
    QUANT_BYTES: tl.constexpr,
    HEADER_BYTES: tl.constexpr,
    PARTS: tl.constexpr,
    APART: tl.constexpr,
    SKIPPED: tl.constexpr,
    INPUTS: tl.constexpr,
    x,
    norm,
    eps,
    bias,
    residual,
    routes,
    out,
    STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FUNCTION: tl.constexpr,
    UP: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_UNITS: tl.constexpr,
):
    """With `routes`, the grid's second axis is the row's experts. With `norm`, x is RMS-normed."""
    pair, expert = tl.program_id(1), tl.program_id(1)
    if routes is not None:
        expert = tl.load(routes + pair).to(tl.int32)
        x += pair * STRIDE
    tile = tl.arange(0, BLOCK_OUT * BLOCK_UNITS)
    rows, output = tile_rows(expert, tile // BLOCK_UNITS, OUTPUTS, UP, BLOCK_OUT)
    sums = tl.zeros((BLOCK_OUT, BLOCK_UNITS, 1), tl.float32)
    squares = tl.zeros((1, BLOCK_UNITS, 4), tl.float32)
    for start in range(0, BLOCKS * UNITS, BLOCK_UNITS):
        units = start + tile % BLOCK_UNITS
        at, header, unit = locate(
            quants, headers, rows, units, BLOCKS, UNITS, QUANT_BYTES, HEADER_BYTES
        )
        for part in tl.static_range(PARTS):
            levels, scale, offset = decode(at, header, codebook, unit, part, PARTS, TYPE)
            first = columns_of(start + tl.arange(0, BLOCK_UNITS), part, PARTS, APART) - SKIPPED
            a, squares = load_word(x, norm, first, squares, INPUTS)
            b, squares = load_word(x, norm, first + 4, squares, INPUTS)
            c, squares = load_word(x, norm, first + 8, squares, INPUTS)
            d, squares = load_word(x, norm, first + 12, squares, INPUTS)
            x0, x1, x2, x3 = by_byte(a, b, c, d)
            dots = dot_run(tl.reshape(levels, BLOCK_OUT, BLOCK_UNITS, 4), x0, x1, x2, x3, TYPE)
            sums += tl.reshape(scale, BLOCK_OUT, BLOCK_UNITS, 1) * dots
            total = tl.sum(a + b + c + d, 2, keep_dims=True) * 2.0**-59
            sums += tl.reshape(offset, BLOCK_OUT, BLOCK_UNITS, 1) * total
    y = tl.reshape(tl.sum(sums, 1), 1, BLOCK_OUT) * 2.0**59
    if norm is not None:
        y *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    y, up = halves(y, UP)
    y = finish(y, up, bias, rows_of(expert, output, OUTPUTS, UP), FUNCTION, UP, ALPHA, LIMIT)
    if routes is not None and FUNCTION is None:
        y *= tl.load(routes + tl.num_programs(1) + pair)
    if residual is not None:
        y += tl.load(residual + output, output < OUTPUTS, 0)
    tl.store(out + pair * OUTPUTS + output, y, output < OUTPUTS)


def matvec(
    matrix: PackedMatrix,
    x: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    stage: Stage = _NO_ACTIVATION,
    residual: Tensor | None = None,
    norm: Tensor | None = None,
    eps: float = 0.0,
    routes: Tensor | None = None,
) -> Tensor:
    """Fills `out`, which has one row, or one for each of the experts in `routes`. So may x."""
    x, units = _in_order(matrix, x, routes), _units(matrix)
    # A thread for each unit. Fewer take turns where more would leave over an eighth of them idle.
    threads = min(padded(units), 128 if -units % 128 <= units // 8 else 64)
    block_out = _MATVEC_ROWS * max(32 // threads, 1)
    if matrix.dtype in ("iq4_nl", "iq4_xs"):  # a load for each weight's level would spill
        block_out //= 2
    _matvec[blocks(out.shape[1] << (stage.up > 0), block_out), len(out)](
        *(*_arguments(matrix), x, norm, eps, bias, residual, routes, out),
        *(x.stride(0) * (len(x) > 1), out.shape[1], *stage, block_out, threads),
        num_warps=max(threads // 32, 1),
    )
    return out


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["headers"])
def _matmul(
    quants,
    headers,
    codebook,
    TYPE: tl.constexpr,
    BLOCKS: tl.constexpr,
    UNITS: tl.constexpr,
    QUANT_BYTES: tl.constexpr,
    HEADER_BYTES: tl.constexpr,
    PARTS: tl.constexpr,
    APART: tl.constexpr,
    SKIPPED: tl.constexpr,
    INPUTS: tl.constexpr,
    x,
    stride,
    bias,
    routes,
    lists,
    counts,
    out,
    rows,
    OUTPUTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    SHARING: tl.constexpr,
    FUNCTION: tl.constexpr,
    UP: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_UNITS: tl.constexpr,
    SPAN: tl.constexpr,
):
    """With `lists`, the grid's second axis is the experts, as in experts._multiply_lists, and
    SHARING pairs read each row of x.

    Without, it splits the inputs, SPAN units each, and `out` has the rows once for each split.
    """
    expert, split = tl.program_id(1), tl.program_id(1)
    if lists is None:
        expert, count = expert * 0, rows
    else:
        split, count = split * 0, tl.load(counts + expert)
    tile = tl.arange(0, BLOCK_OUT * BLOCK_UNITS)
    matrix_rows, output = tile_rows(expert, tile // BLOCK_UNITS, OUTPUTS, UP, BLOCK_OUT)
    for first in range(0, count, BLOCK_ROWS):
        place = first + tl.arange(0, BLOCK_ROWS)[:, None]
        if lists is None:
            source, target = tl.minimum(place, count - 1), split * rows + place
        else:
            target = tl.load(lists + expert * rows + place, place < count, 0)
            source = target // SHARING
        # The weights are the left operand, so that each thread stores its run as whole vectors.
        y = tl.zeros((BLOCK_OUT, BLOCK_ROWS), tl.float32)
        for start in range(0, SPAN, BLOCK_UNITS):
            units = split * SPAN + start + tile % BLOCK_UNITS
            at, header, unit = locate(
                quants, headers, matrix_rows, units, BLOCKS, UNITS, QUANT_BYTES, HEADER_BYTES
            )
            for part in tl.static_range(PARTS):
                levels, scale, offset = decode(at, header, codebook, unit, part, PARTS, TYPE)
                w = tl.reshape(weights_of(levels, scale, offset, TYPE), BLOCK_OUT, BLOCK_UNITS * 16)
                index = tl.arange(0, BLOCK_UNITS * 16)[None, :]
                column = (split * SPAN + start) * (16 * PARTS) - SKIPPED + part * APART * 16
                column += index // (APART * 16) * (APART * 16 * PARTS) + index % (APART * 16)
                real = (column >= 0) & (column < INPUTS)
                values = tl.load(x + source.to(tl.int64) * stride + column, real, 0)
                y = tl.dot(w.to(values.dtype), tl.trans(values), y, input_precision="ieee")
            # Any use of y makes Hopper wait for its matmuls here. Left in flight, they read weights
            # from registers that ptxas before 13.3 may reuse for the next step.
            y += 0.0
        gate, up = halves(tl.trans(y), UP)
        bias_rows = rows_of(expert, output, OUTPUTS, UP)
        result = finish(gate, up, bias, bias_rows, FUNCTION, UP, ALPHA, LIMIT)
        if lists is not None and FUNCTION is None:
            result *= tl.load(routes + target + (target // ACTIVE + 1) * ACTIVE)
        stored = (place < count) & (output < OUTPUTS)
        tl.store(out + target.to(tl.int64) * OUTPUTS + output, result, stored)


@triton.jit(do_not_specialize=["rows"])
def _add_splits(
    partial,
    bias,
    residual,
    stride,
    out,
    rows,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    FUNCTION: tl.constexpr,
    UP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, output = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real, y, up = output < OUTPUTS, tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        sums = partial + (split * rows + row) * (OUTPUTS + UP) + output
        y += tl.load(sums, real, 0)
        if UP > 0:
            up += tl.load(sums + UP, real, 0)
    y = finish(y, up, bias, tl.minimum(output, OUTPUTS - 1), FUNCTION, UP, None, None)
    if residual is not None:
        y += tl.load(residual + row * stride + output, real, 0)
    tl.store(out + row * OUTPUTS + output, y, real)


def _step_shape(matrix: PackedMatrix, x: Tensor, rows: int) -> tuple[int, int]:
    """BLOCK_ROWS and BLOCK_UNITS.

    Float32 would spill a larger step, and so would 64 rows of a type that loads a unit in pieces.
    At 256 columns, Triton stores decoded weights one by one.
    """
    layout = LAYOUTS[matrix.dtype]
    block_rows, columns = (16, 32) if x.itemsize == 4 else (16 if rows <= 16 else 64, 128)
    if block_rows == 64 and matrix.quants.stride(0) < 16 * _units(matrix):
        columns = 64
    return block_rows, max(columns // RUN // layout.parts, layout.apart)


def matmul(
    matrix: PackedMatrix,
    x: Tensor,
    out: Tensor,
    processors: int,
    bias: Tensor | None = None,
    stage: Stage = _NO_ACTIVATION,
    residual: Tensor | None = None,
) -> Tensor:
    """Fills `out`. A matrix with too few outputs to fill the GPU is split along its inputs too."""
    x = _in_order(matrix, x)
    (rows, outputs), (block_rows, block_units) = out.shape, _step_shape(matrix, x, len(x))
    programs, steps = blocks(len(matrix), _BLOCK_OUT), blocks(_units(matrix), block_units)
    wanted = min(blocks(2 * processors, programs), MOST_SPLITS, max(MOST_SUMS // len(matrix), 1))
    steps_each = blocks(steps, wanted)
    splits = blocks(steps, steps_each)
    direct = splits == 1
    sums = out if direct else out.new_empty(splits * rows, len(matrix), dtype=torch.float32)
    _matmul[programs, splits](
        *(*_arguments(matrix), x, x.stride(0), bias if direct else None, None, None, None, sums),
        *(rows, sums.shape[1], 1, 1, *(stage if direct else _NO_ACTIVATION)),
        *(block_rows, _BLOCK_OUT, block_units, steps_each * block_units),
        num_stages=3,
    )
    if direct:
        return out if residual is None else out.add_(residual)
    _add_splits[blocks(outputs, 512), rows](
        *(sums, bias, residual, 0 if residual is None else residual.stride(0), out, rows),
        *(outputs, splits, stage.function, stage.up, 512),
    )
    return out


def multiply_lists(
    stack: PackedMatrix,
    x: Tensor,
    out: Tensor,
    bias: Tensor | None,
    stage: Stage,
    routes: Tensor,
    lists: Tensor,
    counts: Tensor,
    pairs: int,
) -> None:
    """Fills `out`, which has a row for each pair of a row and one of its experts."""
    x = _in_order(stack, x, routes)
    (experts, rows), (block_rows, block_units) = lists.shape, _step_shape(stack, x, pairs)
    _matmul[blocks(len(stack) // experts, _BLOCK_OUT), experts](
        *(*_arguments(stack), x, x.stride(0), bias, routes, lists, counts, out, rows),
        *(out.shape[1], len(out) // rows, len(out) // len(x), *stage),
        *(block_rows, _BLOCK_OUT, block_units, _units(stack)),
        num_stages=3,
    )


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["headers", "ids"])
def _unpack(
    quants,
    headers,
    codebook,
    TYPE: tl.constexpr,
    BLOCKS: tl.constexpr,
    UNITS: tl.constexpr,
    QUANT_BYTES: tl.constexpr,
    HEADER_BYTES: tl.constexpr,
    PARTS: tl.constexpr,
    APART: tl.constexpr,
    SKIPPED: tl.constexpr,
    INPUTS: tl.constexpr,
    ids,
    out,
    count,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_UNITS: tl.constexpr,
):
    tile = tl.arange(0, BLOCK_ROWS * BLOCK_UNITS)
    place = tl.program_id(0) * BLOCK_ROWS + tile // BLOCK_UNITS
    units = tl.program_id(1) * BLOCK_UNITS + tile % BLOCK_UNITS
    rows = tl.minimum(place, count - 1)
    if ids is not None:
        rows = tl.load(ids + rows)
    at, header, unit = locate(
        quants, headers, rows, units, BLOCKS, UNITS, QUANT_BYTES, HEADER_BYTES
    )
    place = place[None, :, None].to(tl.int64)
    for part in tl.static_range(PARTS):
        levels, scale, offset = decode(at, header, codebook, unit, part, PARTS, TYPE)
        column = columns_of(units, part, PARTS, APART) - SKIPPED + tl.arange(0, 16)[None, None, :]
        real = (place < count) & (column >= 0) & (column < INPUTS)
        tl.store(out + place * INPUTS + column, weights_of(levels, scale, offset, TYPE), real)


def unpack(matrix: PackedMatrix, out: Tensor, ids: Tensor | None = None) -> Tensor:
    """Fills `out` with the matrix's rows, or with those at `ids`."""
    block_units = min(padded(_units(matrix)), 32)
    block_rows = 256 // block_units
    _unpack[blocks(len(out), block_rows), blocks(_units(matrix), block_units)](
        *_arguments(matrix), ids, out, len(out), block_rows, block_units
    )
    return out


def matmul_by_tile(matrix: PackedMatrix, x: Tensor, bias: Tensor | None) -> Tensor:
    x = _in_order(matrix, x)
    tiles, y = matrix.tiles(TILE_ELEMENTS), x.new_empty(len(x), len(matrix))
    scratch = x.new_empty(len(matrix[tiles[0]]), matrix.inputs)
    for rows in tiles:
        tile = matrix[rows]
        weight = unpack(tile, scratch[: len(tile)]).T
        if bias is None:
            torch.mm(x, weight, out=y[:, rows])
        else:
            torch.addmm(bias[rows], x, weight, out=y[:, rows])
    return y


def multiply(matrix: PackedMatrix, x: Tensor, dtype: torch.dtype, processors: int) -> Tensor:
    if len(x) > FUSED_ROWS:
        return matmul_by_tile(matrix, x, None).to(dtype)
    out = x.new_empty(len(x), len(matrix), dtype=dtype)
    return matvec(matrix, x, out) if len(x) == 1 else matmul(matrix, x, out, processors)


@kernel(ops.Embed, "triton")
@kernel(ShardedEmbed, "triton")
def embed(op: ops.Embed, ctx: StepContext) -> Tensor:
    def gather(table: PackedMatrix, ids: Tensor) -> Tensor:
        out = ids.new_empty(len(ids), table.inputs, dtype=ctx.weights.dtype)
        return unpack(table, out, ids.contiguous())

    return embedding.embed(op, ctx, gather)
