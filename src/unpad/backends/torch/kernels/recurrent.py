"""Convolution and scans over slots.

A program keeps part of one sequence's state in registers, from its source slot (zeros at the start
of a sequence) through all its rows to its target slot. A padding row has no target.
"""

import triton
import triton.language as tl
from torch import Tensor

from unpad.backends.torch.context import StepContext
from unpad.backends.torch.kernels.common import apply, as_block, blocks, padded, softplus
from unpad.graph import ops
from unpad.nn.registry import kernel


@triton.jit
def sequence_of(offsets, sources, targets):
    sequence = tl.program_id(0)
    start, stop = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
    source, target = tl.load(sources + sequence), tl.load(targets + sequence)
    return start.to(tl.int64), stop - start, as_block(source), as_block(target)


@triton.jit
def read_input(x, stride, history, row, real, resumes, WIDTH: tl.constexpr):
    """Rows before a chunk's first come from its state."""
    current = tl.load(x + row.to(tl.int64) * stride, real & (row >= 0), 0).to(tl.float32)
    return current + tl.load(history + row * WIDTH, real & (row < 0) & resumes, 0)


@triton.jit
def _convolve(
    x,
    stride,
    taps,
    bias,
    out,
    slots,
    offsets,
    sources,
    targets,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    KEPT: tl.constexpr,
    FUNCTION: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    start, length, source, target = sequence_of(offsets, sources, targets)
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    x += start * stride + column
    history = slots + (source + 1) * (TAPS - 1) * WIDTH + column
    for first in range(0, length, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        real = (row < length) & (column < WIDTH)
        y = tl.zeros((ROWS, BLOCK), tl.float32)
        if bias is not None:
            y += tl.load(bias + column, column < WIDTH, 0)
        for tap in tl.static_range(TAPS):
            before = read_input(x, stride, history, row + tap + 1 - TAPS, real, source >= 0, WIDTH)
            y += before * tl.load(taps + tap * WIDTH + column, column < WIDTH, 0)
        tl.store(out + (start + row) * WIDTH + column, apply(y, FUNCTION), real)

    kept = tl.arange(0, KEPT)[:, None]
    written = (kept < TAPS - 1) & (column < WIDTH) & (target >= 0)
    state = read_input(x, stride, history, length + kept + 1 - TAPS, written, source >= 0, WIDTH)
    tl.debug_barrier()  # a slot may be its own source
    tl.store(slots + (target * (TAPS - 1) + kept) * WIDTH + column, state, written)


@kernel(ops.CausalConv, "triton")
def causal_conv(op: ops.CausalConv, ctx: StepContext, x: Tensor) -> Tensor:
    step, slots, bias = ctx.step, ctx.pools.states[op.state], ctx.optional(op.bias)
    taps = ctx.constant(op, lambda: ctx.weight(op.weight)[:, 0].T.contiguous())
    out, width = x.new_empty(x.shape), x.shape[1]
    rows, block = (1, 256) if step.decodes else (32, 64)
    _convolve[len(step.targets), blocks(width, block)](
        *(x, x.stride(0), taps, bias, out, slots, step.offsets, step.sources, step.targets),
        *(width, len(taps), padded(len(taps)), op.function, rows, block),
    )
    return out


@triton.jit
def _scan(
    x,
    x_stride,
    dt,
    dt_stride,
    b,
    b_stride,
    c,
    c_stride,
    a_log,
    skip,
    dt_bias,
    dt_low,
    dt_high,
    out,
    slots,
    offsets,
    sources,
    targets,
    WIDTH: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Mamba-2's scan if there is a `dt_bias`, and else Mamba's."""
    start, length, source, target = sequence_of(offsets, sources, targets)
    parts: tl.constexpr = (GROUP_WIDTH + COLUMNS - 1) // COLUMNS
    group = tl.program_id(1) // parts
    within = tl.program_id(1) % parts * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    column, real = group * GROUP_WIDTH + within, within < GROUP_WIDTH
    head, n = column // HEAD_SIZE, tl.arange(0, BLOCK)[None, :]
    cell, held = column * SIZE + n, real & (n < SIZE)
    state = tl.load(slots + source * WIDTH * SIZE + cell, held & (source >= 0), 0)
    skip_weight = tl.load(skip + head, real, 0)
    if dt_bias is None:
        rate = -tl.exp(tl.load(a_log + cell, held, 0))
    else:
        rate, bias = -tl.exp(tl.load(a_log + head, real, 0)), tl.load(dt_bias + head, real, 0)
    for index in tl.range(length, num_stages=3):
        row = start + index
        value = tl.load(x + row * x_stride + column, real, 0).to(tl.float32)
        d = tl.load(dt + row * dt_stride + head, real, 0).to(tl.float32)
        b_row = tl.load(b + row * b_stride + group * SIZE + n, n < SIZE, 0).to(tl.float32)
        c_row = tl.load(c + row * c_stride + group * SIZE + n, n < SIZE, 0).to(tl.float32)
        if dt_bias is None:
            d = softplus(d)
        else:
            d = tl.minimum(tl.maximum(softplus(d + bias), dt_low), dt_high)
        state = tl.exp(d * rate) * state + d * value * b_row
        y = tl.sum(state * c_row, 1)[:, None] + skip_weight * value
        tl.store(out + row * WIDTH + column, y, real)
    tl.store(slots + target * WIDTH * SIZE + cell, state, held & (target >= 0))


def scan_shape(block: int, decodes: bool) -> tuple[int, int]:
    """Columns and warps. Prefill is serial over rows, so it uses many small programs."""
    return (max(2048 // block, 1), 4) if decodes else (max(256 // block, 4), 1)


@kernel(ops.SelectiveScan, "triton")
@kernel(ops.Mamba2Scan, "triton")
def scan(op: ops.SelectiveScan | ops.Mamba2Scan, ctx: StepContext, *inputs: Tensor) -> Tensor:
    step, slots, (x, dt, b, _) = ctx.step, ctx.pools.states[op.state], inputs
    dt_options: tuple[Tensor | None, float, float] = None, 0.0, 0.0
    if isinstance(op, ops.Mamba2Scan):
        dt_options = ctx.weight(op.dt_bias), *op.dt_limits
    out, width, size = x.new_empty(x.shape), x.shape[1], slots.shape[-1]
    groups, (columns, warps) = b.shape[1] // size, scan_shape(padded(size), step.decodes)
    _scan[len(step.targets), groups * blocks(width // groups, columns)](
        *(item for value in inputs for item in (value, value.stride(0))),
        *(ctx.weight(op.a_log), ctx.weight(op.skip), *dt_options),
        *(out, slots, step.offsets, step.sources, step.targets),
        *(width, width // dt.shape[1], width // groups, size, columns, padded(size)),
        num_warps=warps,
    )
    return out


@triton.jit
def _gated_delta_rule(
    q,
    q_stride,
    k,
    k_stride,
    v,
    v_stride,
    a,
    a_stride,
    b,
    b_stride,
    a_log,
    dt_bias,
    scale,
    out,
    slots,
    offsets,
    sources,
    targets,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    TILED: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A slot holds each head's state transposed, so that sums over keys run along memory."""
    start, length, source, target = sequence_of(offsets, sources, targets)
    head = tl.program_id(1)
    key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
    within = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    column, real, n = head * SIZE + within, within < SIZE, tl.arange(0, BLOCK)[None, :]
    cell, held = column * KEY_SIZE + n, real & (n < KEY_SIZE)
    state = tl.load(slots + source * HEADS * SIZE * KEY_SIZE + cell, held & (source >= 0), 0)
    rate, bias = -tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    for index in tl.range(length, num_stages=3):
        row = start + index
        query = tl.load(q + row * q_stride + key_head * KEY_SIZE + n, n < KEY_SIZE, 0)
        key = tl.load(k + row * k_stride + key_head * KEY_SIZE + n, n < KEY_SIZE, 0)
        value = tl.load(v + row * v_stride + column, real, 0).to(tl.float32)
        decay = tl.exp(rate * softplus(tl.load(a + row * a_stride + head).to(tl.float32) + bias))
        beta = tl.sigmoid(tl.load(b + row * b_stride + head).to(tl.float32))
        query, key = query.to(tl.float32), key.to(tl.float32)
        query *= tl.rsqrt(tl.sum(query * query, 1)[:, None] + 1e-6) * scale
        key *= tl.rsqrt(tl.sum(key * key, 1)[:, None] + 1e-6)
        state *= decay
        state += (value - tl.sum(state * key, 1)[:, None]) * beta * key
        tl.store(out + row * HEADS * SIZE + column, tl.sum(state * query, 1)[:, None], real)
    tl.store(slots + target * HEADS * SIZE * KEY_SIZE + cell, state, held & (target >= 0))


@kernel(ops.GatedDeltaRule, "triton")
def gated_delta_rule(op: ops.GatedDeltaRule, ctx: StepContext, *inputs: Tensor) -> Tensor:
    step, slots = ctx.step, ctx.pools.states[op.state]
    (heads, key_size, size), (_, k, v, _, _) = op.state.shape, inputs
    out, (columns, warps) = v.new_empty(v.shape), scan_shape(padded(key_size), step.decodes)
    columns = min(columns, padded(size))
    _gated_delta_rule[len(step.targets), heads, blocks(size, columns)](
        *(item for value in inputs for item in (value, value.stride(0))),
        *(ctx.weight(op.a_log), ctx.weight(op.dt_bias), key_size**-0.5),
        *(out, slots, step.offsets, step.sources, step.targets),
        *(heads, k.shape[1] // key_size, op.tiled, key_size, size, columns, padded(key_size)),
        num_warps=warps,
    )
    return out
