"""The causal convolution. A program takes a tile of tokens and a block of channels.

Backward computes the gradient before the activation, then convolves that in the other direction.
"""

import triton
import triton.language as tl
from torch import Tensor

from unpad.nn.kernels import common
from unpad.nn.kernels.common import kernel, locate, read, sigmoid, silu_grad, write

CHUNK, CHANNELS = 32, 64


@triton.jit
def _weighted(
    x, x_stride, weight, bias, rows, start, end, channels, width,
    TAPS: tl.constexpr, DIRECTION: tl.constexpr,
):  # fmt: skip
    total = tl.zeros((rows.shape[0], channels.shape[0]), tl.float32)
    for tap in tl.static_range(TAPS):
        source = rows - DIRECTION * (TAPS - 1 - tap)
        inputs = read(x, x_stride, source, (source >= start) & (source < end), channels, width)
        factors = tl.load(weight + channels * TAPS + tap, channels < width, 0.0)
        total += inputs * factors.to(tl.float32)[None, :]
    if bias is not None:
        total += tl.load(bias + channels, channels < width, 0.0).to(tl.float32)[None, :]
    return total


@kernel
def _convolve(
    offsets, sequences, tokens, x, x_stride, weight, bias, y, width,
    TAPS: tl.constexpr, SILU: tl.constexpr, DIRECTION: tl.constexpr,
    CHUNK: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    _, start, end, first = locate(offsets, sequences, tokens, CHUNK)
    if first >= end:
        return
    rows = first + tl.arange(0, CHUNK)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    total = _weighted(x, x_stride, weight, bias, rows, start, end, channels, width, TAPS, DIRECTION)
    if SILU:
        total *= sigmoid(total)
    write(y, width, rows, rows < end, channels, width, total)


@kernel
def _backward(
    offsets, sequences, tokens, x, x_stride, dy, dy_stride, weight, bias, dtotal, sums, width,
    TAPS: tl.constexpr, SILU: tl.constexpr, CHUNK: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    _, start, end, first = locate(offsets, sequences, tokens, CHUNK)
    if first >= end:
        return
    rows = first + tl.arange(0, CHUNK)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    grad = read(dy, dy_stride, rows, rows < end, channels, width)
    if SILU:
        total = _weighted(x, x_stride, weight, bias, rows, start, end, channels, width, TAPS, 1)
        grad *= silu_grad(total, sigmoid(total))
    write(dtotal, width, rows, rows < end, channels, width, grad)
    sums += tl.program_id(0).to(tl.int64) * (TAPS + 1) * width + channels
    for tap in tl.static_range(TAPS):
        source = rows - (TAPS - 1 - tap)
        inputs = read(x, x_stride, source, (source >= start) & (rows < end), channels, width)
        tl.store(sums + tap * width, tl.sum(grad * inputs, 0), channels < width)
    tl.store(sums + TAPS * width, tl.sum(grad, 0), channels < width)


def _run(
    x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor, y: Tensor, *options: int
) -> Tensor:
    width, taps = weight.shape
    _convolve[common.tiles(offsets, x, CHUNK), triton.cdiv(width, CHANNELS)](
        *common.ragged(offsets, x), *common.strided(x), common.dense(weight), common.dense(bias),
        y, width, taps, *options, CHUNK, CHANNELS,
    )  # fmt: skip
    return y


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor, silu: bool) -> Tensor:
    return _run(x, weight, bias, offsets, common.like(x), silu, 1)


def backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor, silu: bool
) -> list[Tensor]:
    (width, taps), tiles = weight.shape, common.tiles(offsets, x, CHUNK)
    dtotal, sums = common.operand(x, *x.shape), common.zeros(x, tiles, taps + 1, width)
    _backward[tiles, triton.cdiv(width, CHANNELS)](
        *common.ragged(offsets, x), *common.strided(x, dy), common.dense(weight),
        common.dense(bias), dtotal, sums, width, taps, silu, CHUNK, CHANNELS,
    )  # fmt: skip
    dx, sums = _run(dtotal, weight, None, offsets, common.like(x), False, -1), sums.sum(0)
    # An operator's results may not share memory.
    return common.gradients((x, dx), (weight, sums[:taps].T), (bias, sums[taps].clone()))
