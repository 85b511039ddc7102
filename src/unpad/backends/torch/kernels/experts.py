"""Routed experts, with no capacity limit and no host reads, so a CUDA graph can capture them.

A pair is a row and one of its experts. Pairs are listed by expert, and a program multiplies all of
one expert's by a block of its weights. A single row skips the lists: each pair is one matvec.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from unpad.backends.torch.context import StepContext
from unpad.backends.torch.kernels import quantised
from unpad.backends.torch.kernels.common import blocks, padded
from unpad.backends.torch.kernels.epilogue import Stage, finish, rows_of
from unpad.backends.torch.kernels.rowwise import matvec_shape, multiply_row
from unpad.backends.torch.packed import PackedMatrix
from unpad.graph import ops
from unpad.nn import reference
from unpad.nn.context import Context
from unpad.nn.registry import kernel

Stack = Tensor | PackedMatrix


@triton.jit
def rank_best(scores, COUNT: tl.constexpr):
    """The rank of each of the COUNT best scores, and COUNT for the others."""
    index = tl.arange(0, scores.shape[0])
    rank = tl.full(scores.shape, COUNT, tl.int32)
    for place in range(COUNT):
        chosen = index == tl.argmax(scores, 0)
        rank, scores = tl.where(chosen, place, rank), tl.where(chosen, float("-inf"), scores)
    return rank


@triton.jit
def within_best_groups(scores, SIZE: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """Keeps the scores of the COUNT groups of SIZE whose two best have the highest sum."""
    expert = tl.arange(0, scores.shape[0])[None, :]
    member = expert // SIZE == tl.arange(0, BLOCK)[:, None]
    own = tl.where(member, scores[None, :], float("-inf"))
    others = tl.where(expert == tl.argmax(own, 1)[:, None], float("-inf"), own)
    chosen = rank_best(tl.max(own, 1) + tl.max(others, 1), COUNT) < COUNT
    return tl.max(tl.where(chosen[:, None], own, float("-inf")), 0)


@triton.jit
def _route(
    scores,
    stride,
    scale,
    bias,
    out,
    factor,
    eps,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    NORMALISE: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    ACTIVE_GROUPS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    real = expert < EXPERTS
    score = tl.load(scores + row * stride + expert, real, float("-inf")).to(tl.float32)
    share = tl.sigmoid(score) if SIGMOID else tl.exp(score - tl.max(score))
    if SIGMOID:
        score = share
    if bias is not None:
        score += tl.load(bias + expert, real, 0)
    # Even a row of NaN must choose distinct experts that exist.
    score = tl.where(real, tl.where(score > -1e38, score, -1e38), float("-inf"))
    if GROUPS > 1:
        score = within_best_groups(score, EXPERTS // GROUPS, ACTIVE_GROUPS, BLOCK_GROUPS)
    rank = rank_best(score, ACTIVE)
    if NORMALISE:
        share /= tl.sum(tl.where(rank < ACTIVE, share, 0)) + (eps if SIGMOID else 0.0)
    elif not SIGMOID:
        share /= tl.sum(share)
    share *= factor
    if scale is not None:
        share *= tl.load(scale + expert, real, 0)
    tl.store(out + row * 2 * ACTIVE + rank, expert.to(tl.float32), rank < ACTIVE)
    tl.store(out + row * 2 * ACTIVE + ACTIVE + rank, share, rank < ACTIVE)


@kernel(ops.Route, "triton")
def route(op: ops.Route, ctx: Context, scores: Tensor) -> Tensor:
    (rows, count), weights = scores.shape, (ctx.optional(op.scale), ctx.optional(op.bias))
    out = scores.new_empty(rows, 2 * op.active, dtype=torch.float32)
    _route[rows,](
        *(scores, scores.stride(0), *weights, out, float(op.factor), op.eps),
        *(count, op.active, op.normalise, op.function == "sigmoid"),
        *(op.groups, op.active_groups, padded(op.groups), padded(count)),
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
    bias,
    routes,
    lists,
    counts,
    out,
    rows,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    FUNCTION: tl.constexpr,
    UP: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
):
    """With a FUNCTION, each pair's gate and up projections. Without, its down projection."""
    expert = tl.program_id(1)
    output = tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]
    matrix_rows = rows_of(expert, output, OUTPUTS, UP)
    weights = matrices + matrix_rows * INPUTS
    count = tl.load(counts + expert)
    for first in range(0, count, PAIRS):
        place = first + tl.arange(0, PAIRS)[:, None]
        pair = tl.load(lists + expert * rows + place, place < count, 0).to(tl.int64)
        source = x + (pair if FUNCTION is None else pair // ACTIVE) * stride
        y = tl.zeros((PAIRS, BLOCK_OUT), tl.float32)
        up = tl.zeros((PAIRS, BLOCK_OUT), tl.float32)
        for start in range(0, INPUTS, BLOCK_IN):
            column = start + tl.arange(0, BLOCK_IN)
            values = tl.load(source + column[None, :], (column < INPUTS)[None, :], 0)
            held = (column < INPUTS)[:, None]
            w = tl.load(weights + column[:, None], held, 0)
            y = tl.dot(values, w, y, input_precision="ieee")
            if UP > 0:
                w = tl.load(weights + UP * INPUTS + column[:, None], held, 0)
                up = tl.dot(values, w, up, input_precision="ieee")
        y = finish(y, up, bias, matrix_rows, FUNCTION, UP, ALPHA, LIMIT)
        if FUNCTION is None:
            y *= tl.load(routes + pair + (pair // ACTIVE + 1) * ACTIVE)
        tl.store(out + pair * OUTPUTS + output, y, (place < count) & (output < OUTPUTS))


@triton.jit
def _multiply_pairs(
    x,
    matrices,
    bias,
    routes,
    out,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    FUNCTION: tl.constexpr,
    UP: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
):
    """As _multiply_lists, for the pairs of one row."""
    pair, output = tl.program_id(1), tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    rows = rows_of(tl.load(routes + pair), output, OUTPUTS, UP)
    x += pair * (INPUTS if FUNCTION is None else 0)
    y, up = multiply_row(x, matrices, None, 0.0, rows, INPUTS, UP, BLOCK_IN)
    y = finish(y, up, bias, rows, FUNCTION, UP, ALPHA, LIMIT)
    if FUNCTION is None:
        y *= tl.load(routes + ACTIVE + pair)
    tl.store(out + pair * OUTPUTS + output, y, output < OUTPUTS)


def _project_row(
    routes: Tensor, x: Tensor, stack: Stack, bias: Tensor | None, out: Tensor, stage: Stage
) -> None:
    if isinstance(stack, PackedMatrix):
        quantised.matvec(stack, x, out, bias, stage, routes=routes)
        return
    (active, outputs), shape = out.shape, matvec_shape(x.shape[1], stage.up > 0)
    _multiply_pairs[blocks(outputs, shape[0]), active](
        x, stack, bias, routes, out, outputs, x.shape[1], active, *stage, *shape
    )


def _project_rows(
    routes: Tensor,
    lists: Tensor,
    counts: Tensor,
    x: Tensor,
    stack: Stack,
    bias: Tensor | None,
    out: Tensor,
    stage: Stage,
) -> None:
    count, rows = lists.shape
    pairs = 16 if len(out) <= 12 * count else 64
    if isinstance(stack, PackedMatrix):
        quantised.multiply_lists(stack, x, out, bias, stage, routes, lists, counts, pairs)
        return
    _multiply_lists[blocks(out.shape[1], 64), count](
        *(x, x.stride(0), stack, bias, routes, lists, counts, out, rows),
        *(out.shape[1], x.shape[1], len(out) // rows, *stage, pairs, 64, 128 // x.itemsize),
        num_stages=4,
    )


@kernel(ops.Experts, "triton")
def experts(op: ops.Experts, ctx: StepContext, x: Tensor, routes: Tensor) -> Tensor:
    stacks = ctx.weights.stacks
    if any(weight not in stacks for weight in op.matrices):
        return reference.experts(op, ctx, x, routes)
    rows, active = len(x), routes.shape[1] // 2
    project = partial(_project_row, routes)
    if rows > 1:
        lists = routes.new_empty(op.count, rows, dtype=torch.int32)
        counts = lists.new_empty(op.count)
        _list_pairs[op.count,](routes, lists, counts, rows, active, 1024)
        project = partial(_project_rows, routes, lists, counts)
    inner, results = x.new_empty(rows * active, op.hidden), x.new_empty(rows * active, op.width)
    to_up = (1 if op.interleaved else op.hidden) if op.gated and not op.up else 0
    first = Stage(op.function, to_up, *op.clamp or ())
    project(x, stacks[op.gate_up], ctx.optional(op.gate_up_bias), inner, first)
    if op.up:
        project(x, stacks[op.up], None, up := torch.empty_like(inner), Stage("identity"))
        inner *= up
    project(inner, stacks[op.down], ctx.optional(op.down_bias), results, Stage())
    return results.view(rows, active, op.width).sum(1)
