"""The causal convolution. A program takes a tile of tokens and a block of channels.

Backward computes the gradient before the activation, then convolves that in the other direction.
In a forest, a segment's first rows read its ancestors' inputs, and its last rows read its
descendants' gradients.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from unpad.nn.kernels import common
from unpad.nn.kernels.common import kernel, locate, read, sigmoid, silu_grad, span, write
from unpad.nn.kernels.forest import describe, origin, parent_of, subtree_size

CHUNK, CHANNELS = 32, 64


@triton.jit
def _sources(offsets, tokens, forest, segment, first, CHUNK: tl.constexpr):
    """The rows from `first` on, and which of them exist. Those before the segment are its
    ancestors' last rows."""
    start, end = span(offsets, segment, tokens)
    rows = first + tl.arange(0, CHUNK)
    live = rows < end
    if forest is not None:
        parent = parent_of(forest, segment)
        while (first < start) & (parent >= 0):
            parent_start, parent_end = span(offsets, parent, tokens)
            rows = tl.where(rows < start, rows - start + parent_end, rows)
            first, start = first - start + parent_end, parent_start
            parent = parent_of(forest, parent)
    return rows, live & (rows >= start)


@triton.jit
def _weighted(
    offsets, tokens, forest, segment, x, x_stride, weight, bias, first, channels, width,
    TAPS: tl.constexpr, DIRECTION: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    total = tl.zeros((CHUNK, channels.shape[0]), tl.float32)
    for tap in tl.static_range(TAPS):
        source = first - DIRECTION * (TAPS - 1 - tap)
        sources, live = _sources(offsets, tokens, forest, segment, source, CHUNK)
        inputs = read(x, x_stride, sources, live, channels, width)
        factors = tl.load(weight + channels * TAPS + tap, channels < width, 0.0)
        total += inputs * factors.to(tl.float32)[None, :]
    if bias is not None:
        total += tl.load(bias + channels, channels < width, 0.0).to(tl.float32)[None, :]
    return total


@kernel
def _convolve(
    offsets, sequences, tokens, forest, x, x_stride, weight, bias, y, width,
    TAPS: tl.constexpr, SILU: tl.constexpr, DIRECTION: tl.constexpr,
    CHUNK: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    sequence, _, end, first = locate(offsets, sequences, tokens, CHUNK)
    if first >= end:
        return
    rows = first + tl.arange(0, CHUNK)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    total = _weighted(
        offsets, tokens, forest if DIRECTION == 1 else None, sequence, x, x_stride, weight, bias,
        first, channels, width, TAPS, DIRECTION, CHUNK,
    )  # fmt: skip
    if forest is not None and DIRECTION == -1:
        for i in range(1, subtree_size(forest, sequence)):
            moved = first + origin(forest, sequence + i) - origin(forest, sequence)
            if moved + CHUNK + TAPS - 1 > span(offsets, sequence + i, tokens)[0]:
                total += _weighted(
                    offsets, tokens, None, sequence + i, x, x_stride, weight, None, moved,
                    channels, width, TAPS, DIRECTION, CHUNK,
                )  # fmt: skip
    if SILU:
        total *= sigmoid(total)
    write(y, width, rows, rows < end, channels, width, total)


@kernel
def _backward(
    offsets, sequences, tokens, forest, x, x_stride, dy, dy_stride, weight, bias, dtotal, sums,
    width, TAPS: tl.constexpr, SILU: tl.constexpr, CHUNK: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    sequence, _, end, first = locate(offsets, sequences, tokens, CHUNK)
    if first >= end:
        return
    rows = first + tl.arange(0, CHUNK)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    grad = read(dy, dy_stride, rows, rows < end, channels, width)
    if SILU:
        total = _weighted(
            offsets, tokens, forest, sequence, x, x_stride, weight, bias, first, channels, width,
            TAPS, 1, CHUNK,
        )  # fmt: skip
        grad *= silu_grad(total, sigmoid(total))
    write(dtotal, width, rows, rows < end, channels, width, grad)
    sums += tl.program_id(0).to(tl.int64) * (TAPS + 1) * width + channels
    for tap in tl.static_range(TAPS):
        sources, live = _sources(offsets, tokens, forest, sequence, first - (TAPS - 1 - tap), CHUNK)
        inputs = read(x, x_stride, sources, live & (rows < end), channels, width)
        tl.store(sums + tap * width, tl.sum(grad * inputs, 0), channels < width)
    tl.store(sums + TAPS * width, tl.sum(grad, 0), channels < width)


def _run(
    x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor, forest: Tensor | None,
    y: Tensor, *options: int,
) -> Tensor:  # fmt: skip
    width, taps = weight.shape
    _convolve[common.tiles(offsets, x, CHUNK), triton.cdiv(width, CHANNELS)](
        *common.ragged(offsets, x), forest, *common.strided(x), common.dense(weight),
        common.dense(bias), y, width, taps, *options, CHUNK, CHANNELS,
    )  # fmt: skip
    return y


def forward(*arguments: Any) -> Tensor:
    x, weight, bias, offsets, silu, parents = arguments
    return _run(x, weight, bias, offsets, describe(offsets, parents, x), common.like(x), silu, 1)


def backward(dy: Tensor, *arguments: Any) -> list[Tensor]:
    x, weight, bias, offsets, silu, parents = arguments
    forest = describe(offsets, parents, x)
    (width, taps), tiles = weight.shape, common.tiles(offsets, x, CHUNK)
    dtotal, sums = common.operand(x, *x.shape), common.zeros(x, tiles, taps + 1, width)
    _backward[tiles, triton.cdiv(width, CHANNELS)](
        *common.ragged(offsets, x), forest, *common.strided(x, dy), common.dense(weight),
        common.dense(bias), dtotal, sums, width, taps, silu, CHUNK, CHANNELS,
    )  # fmt: skip
    dx, sums = _run(dtotal, weight, None, offsets, forest, common.like(x), False, -1), sums.sum(0)
    # An operator's results may not share memory.
    return common.gradients((x, dx), (weight, sums[:taps].T), (bias, sums[taps].clone()))
