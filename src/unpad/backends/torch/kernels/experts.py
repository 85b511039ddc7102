"""Routed experts, with no capacity limit and no host reads, so a CUDA graph can capture them.

A pair is a row and one of its experts. Pairs are listed by expert, and a program multiplies all of
one expert's by a block of its weights. A single row skips the lists: each pair is one matvec.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from unpad.backends.torch.kernels.common import apply, blocks, padded
from unpad.backends.torch.kernels.rowwise import matvec_shape, multiply_row
from unpad.graph import ops
from unpad.nn import reference
from unpad.nn.context import Context, DenseMatrix
from unpad.nn.registry import kernel


@triton.jit
def _route(
    scores,
    stride,
    scale,
    out,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    NORMALISE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    score = tl.load(scores + row * stride + expert, expert < EXPERTS, float("-inf")).to(tl.float32)
    # Even a row of NaN must choose distinct experts that exist.
    remaining = tl.where(expert < EXPERTS, tl.where(score > -1e38, score, -1e38), float("-inf"))
    rank = tl.full((BLOCK,), ACTIVE, tl.int32)
    for place in range(ACTIVE):
        chosen = expert == tl.argmax(remaining, 0)
        rank, remaining = tl.where(chosen, place, rank), tl.where(chosen, float("-inf"), remaining)
    share = tl.exp(score - tl.max(score))
    share /= tl.sum(tl.where(rank < ACTIVE, share, 0) if NORMALISE else share)
    if scale is not None:
        share *= tl.load(scale + expert, expert < EXPERTS, 0)
    tl.store(out + row * 2 * ACTIVE + rank, expert.to(tl.float32), rank < ACTIVE)
    tl.store(out + row * 2 * ACTIVE + ACTIVE + rank, share, rank < ACTIVE)


@kernel(ops.Route, "triton")
def route(op: ops.Route, ctx: Context, scores: Tensor) -> Tensor:
    (rows, count), scale = scores.shape, ctx.optional(op.scale)
    out = scores.new_empty(rows, 2 * op.active, dtype=torch.float32)
    _route[rows,](
        *(scores, scores.stride(0), scale, out, count, op.active, op.normalise, padded(count)),
        num_warps=1,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _list_pairs(routes, lists, counts, rows, ACTIVE: tl.constexpr, BLOCK: tl.constexpr):
    expert, count = tl.program_id(0), 0
    for first in range(0, rows * ACTIVE, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        hit = tl.load(routes + pair + pair // ACTIVE * ACTIVE, pair < rows * ACTIVE, -1) == expert
        tl.store(lists + expert * rows + count + tl.cumsum(hit.to(tl.int32), 0) - 1, pair, hit)
        count += tl.sum(hit.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["rows"])
def _multiply_lists(
    x,
    stride,
    matrices,
    routes,
    lists,
    counts,
    out,
    rows,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    FUNCTION: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
):
    """With a FUNCTION, each pair's gate and up projections. Without, its down projection."""
    gated: tl.constexpr = FUNCTION is not None
    expert = tl.program_id(1)
    output = tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]
    weights = matrices + (expert.to(tl.int64) * (2 if gated else 1) * OUTPUTS + output) * INPUTS
    count = tl.load(counts + expert)
    for first in range(0, count, PAIRS):
        place = first + tl.arange(0, PAIRS)[:, None]
        pair = tl.load(lists + expert * rows + place, place < count, 0).to(tl.int64)
        source = x + (pair // ACTIVE if gated else pair) * stride
        y = tl.zeros((PAIRS, BLOCK_OUT), tl.float32)
        up = tl.zeros((PAIRS, BLOCK_OUT), tl.float32)
        for start in range(0, INPUTS, BLOCK_IN):
            column = start + tl.arange(0, BLOCK_IN)
            values = tl.load(source + column[None, :], (column < INPUTS)[None, :], 0)
            held = (column < INPUTS)[:, None] & (output < OUTPUTS)
            w = tl.load(weights + column[:, None], held, 0)
            y = tl.dot(values, w, y, input_precision="ieee")
            if gated:
                w = tl.load(weights + OUTPUTS * INPUTS + column[:, None], held, 0)
                up = tl.dot(values, w, up, input_precision="ieee")
        if gated:
            y = apply(y, FUNCTION) * up
        else:
            y *= tl.load(routes + pair + (pair // ACTIVE + 1) * ACTIVE)
        tl.store(out + pair * OUTPUTS + output, y, (place < count) & (output < OUTPUTS))


@triton.jit
def _multiply_pairs(
    x,
    matrices,
    routes,
    out,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    FUNCTION: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
):
    """As _multiply_lists, for the pairs of one row."""
    gated: tl.constexpr = FUNCTION is not None
    pair, output = tl.program_id(1), tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    matrix = matrices + tl.load(routes + pair).to(tl.int64) * (2 if gated else 1) * OUTPUTS * INPUTS
    x += pair * (0 if gated else INPUTS)
    y, up = multiply_row(x, matrix, None, 0.0, output, OUTPUTS, INPUTS, gated, BLOCK_IN)
    y = apply(y, FUNCTION) * up if gated else y * tl.load(routes + ACTIVE + pair)
    tl.store(out + pair * OUTPUTS + output, y, output < OUTPUTS)


@kernel(ops.Experts, "triton")
def experts(op: ops.Experts, ctx: Context, x: Tensor, routes: Tensor) -> Tensor:
    if not isinstance(ctx.experts(op.down)[0], DenseMatrix):
        return reference.experts(op, ctx, x, routes)
    gate_up, down = ctx.weight(op.gate_up), ctx.weight(op.down)
    (count, width, hidden), rows, active = down.shape, len(x), routes.shape[1] // 2
    inner, results = x.new_empty(rows * active, hidden), x.new_empty(rows * active, width)
    stages = ((x, gate_up, inner, op.function), (inner, down, results, None))
    if rows == 1:
        for source, matrices, out, activation in stages:
            shape = matvec_shape(source.shape[1], activation is not None)
            _multiply_pairs[blocks(out.shape[1], shape[0]), active](
                *(source, matrices, routes, out, out.shape[1], source.shape[1], active),
                *(activation, *shape),
            )
        return results.sum(0, keepdim=True)

    lists = routes.new_empty(count, rows, dtype=torch.int32)
    counts = lists.new_empty(count)
    _list_pairs[count,](routes, lists, counts, rows, active, 1024)
    pairs = 16 if rows * active <= 12 * count else 64
    for source, matrices, out, activation in stages:
        _multiply_lists[blocks(out.shape[1], 64), count](
            *(source, source.stride(0), matrices, routes, lists, counts, out, rows),
            *(out.shape[1], source.shape[1], active, activation, pairs, 64, 128 // x.itemsize),
            num_stages=4,
        )
    return results.view(rows, active, width).sum(1)
