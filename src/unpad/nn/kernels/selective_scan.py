"""Mamba's scan. A program walks a tile's tokens with [channels, state size] in its registers.

All tiles run at once, so one long sequence fills the device as well as many short ones do:

1. `_summarise` finds what each tile adds to a state of zeros, and the sum of its time steps.
2. `_carry` turns those into the true state between each two tiles.
3. `_scan` starts each tile from there.

Backward carries the state's gradient in reverse. Its `_summarise` also checkpoints the state every
RUN tokens (`marks`). `_backward` recomputes each run from there, and goes through it in reverse.

In a forest, `_summarise` also stores what each segment's last tile adds to the state (`lasts`), and
its first tile to the gradient (`dfirsts`), so that `_carry` can go on across the segment's edges.
"""

# Triton builds a tuple by adding to it, and cannot unpack into one.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment"

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from unpad.nn.kernels import common
from unpad.nn.kernels.common import (
    kernel,
    locate,
    mask_if,
    sigmoid,
    silu_grad,
    softplus,
    span,
    state_at,
)
from unpad.nn.kernels.forest import (
    describe,
    load_state,
    refuse_states,
    state_index,
    store_state,
    tree_size,
)

CHUNK, RUN, CHANNELS = 64, 4, 32
_LOG2_E = tl.constexpr(1.4426950408889634)
_LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def _cells(a, WIDTH: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's channels and state columns, their places in a state, and a / ln 2."""
    channels, columns = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, BLOCK)
    cells = channels[:, None] * SIZE + columns[None, :]
    real = (channels < WIDTH)[:, None] & (columns < SIZE)[None, :]
    return channels, columns, cells, real, tl.load(a + cells, real, 0.0) * _LOG2_E


@triton.jit
def _row(x, stride, row, live, columns, width):
    """Zeros for a tensor that was not given."""
    if x is None:
        values = tl.zeros(columns.shape, tl.float32)
    else:
        values = tl.load(x + row * stride + columns, mask_if(live, columns < width), 0.0).to(
            tl.float32
        )
    return values


@triton.jit
def _step(dt, live, SOFTPLUS: tl.constexpr):
    """A step of 0, past the sequence's end, leaves the state as it is."""
    if SOFTPLUS:
        dt = softplus(dt)
    return tl.where(live, dt, 0.0)


@kernel
def _summarise(
    offsets, sequences, tokens, forest, x, x_stride, dt, dt_stride, b, b_stride, c, c_stride,
    gate, gate_stride, dy, dy_stride, a, dt_bias, states, totals, lasts, dstates, dfirsts,
    marks, mark_totals,
    SOFTPLUS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, CHUNK: tl.constexpr,
    RUN: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sequence, start, end, first = locate(offsets, sequences, tokens, CHUNK)
    if first + (CHUNK if dy is None and forest is None else 0) >= end:
        return
    channels, columns, cells, real, rate = _cells(a, WIDTH, SIZE, CHANNELS, BLOCK)
    bias = _row(dt_bias, 0, 0, first < end, channels, WIDTH)
    state, dstate = tl.zeros_like(rate), tl.zeros_like(rate)
    from_start, total = state + 1, tl.zeros_like(bias)
    for run in range(first, tl.minimum(first + CHUNK, end), RUN):
        if dy is not None:
            mark = tl.cast(run // RUN, tl.int64) * WIDTH
            tl.store(marks + mark * SIZE + cells, state, mask_if(run > first, real))
            tl.store(mark_totals + mark + channels, total, mask_if(run > first, channels < WIDTH))
        for i in tl.static_range(RUN):
            row = run + i
            live = row < end
            step = _step(_row(dt, dt_stride, row, live, channels, WIDTH) + bias, live, SOFTPLUS)
            added = step * _row(x, x_stride, row, live, channels, WIDTH)
            decay = tl.exp2(step[:, None] * rate)
            bs = _row(b, b_stride, row, live, columns, SIZE)
            state = decay * state + added[:, None] * bs[None, :]
            total += step
            if dy is not None:
                grad = _row(dy, dy_stride, row, live, channels, WIDTH)
                if gate is not None:
                    gates = _row(gate, gate_stride, row, live, channels, WIDTH)
                    grad *= gates * sigmoid(gates)
                from_start *= decay
                cs = _row(c, c_stride, row, live, columns, SIZE)
                dstate += from_start * (grad[:, None] * cs[None, :])
    slot = first // CHUNK
    tl.store(states + (slot + 1) * WIDTH * SIZE + cells, state, mask_if(first + CHUNK < end, real))
    tl.store(totals + tl.program_id(0).to(tl.int64) * WIDTH + channels, total, channels < WIDTH)
    if dy is not None:
        tl.store(dstates + slot * WIDTH * SIZE + cells, dstate, mask_if(first > start, real))
    if forest is not None:
        own = sequence * WIDTH * SIZE + cells
        tl.store(lasts + own, state, mask_if(first + CHUNK >= end, real))
        if dy is not None:
            tl.store(dfirsts + own, dstate, mask_if(first == start, real))


@triton.jit
def _carry_tree(
    offsets, tokens, forest, a, totals, states, initial, outermost, REVERSE: tl.constexpr,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, CHUNK: tl.constexpr, CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    root = tl.program_id(0).to(tl.int64)
    channels, _, cells, real, rate = _cells(a, WIDTH, SIZE, CHANNELS, BLOCK)
    segments = tree_size(forest, root)
    for done in range(segments):
        sequence = root + ((segments - 1 - done) if REVERSE else done)
        start, end = span(offsets, sequence, tokens)
        base, edges = start // CHUNK, tl.maximum(end - start - 1, 0) // CHUNK
        before = state_index(forest, sequence)
        state = load_state(initial, sequence if REVERSE else before, WIDTH * SIZE, cells, real)
        for i in range(edges):
            tile = base + ((edges - i) if REVERSE else i)
            place = states + (tile + (0 if REVERSE else 1)) * WIDTH * SIZE + cells
            total = tl.load(totals + (tile + sequence) * WIDTH + channels, channels < WIDTH, 0.0)
            state = tl.exp2(total[:, None] * rate) * state + tl.load(place, real, 0.0)
            tl.debug_barrier()  # threads may hold copies of a cell, and all must have read it
            tl.store(place, state, real)
        if forest is not None:
            last = base + sequence + (0 if REVERSE else edges)
            state *= tl.exp2(
                _row(totals, WIDTH, last, start < end, channels, WIDTH)[:, None] * rate
            )
            state += load_state(outermost, sequence, WIDTH * SIZE, cells, real)
            index = before if REVERSE else sequence
            store_state(forest, initial, index, WIDTH * SIZE, cells, real, state)


@kernel
def _carry(
    offsets, sequences, tokens, forest, a, totals, states, initial, lasts, dstates, dfinal, dfirsts,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, CHUNK: tl.constexpr, CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    _carry_tree(
        offsets, tokens, forest, a, totals, states, initial, lasts, False,
        WIDTH, SIZE, CHUNK, CHANNELS, BLOCK,
    )  # fmt: skip
    if dstates is not None:
        _carry_tree(
            offsets, tokens, forest, a, totals, dstates, dfinal, dfirsts, True,
            WIDTH, SIZE, CHUNK, CHANNELS, BLOCK,
        )  # fmt: skip


@kernel
def _scan(
    offsets, sequences, tokens, forest, x, x_stride, dt, dt_stride, b, b_stride, c, c_stride,
    gate, gate_stride, a, dt_bias, skip, states, initial, y, final,
    SOFTPLUS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, CHUNK: tl.constexpr,
    RUN: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sequence, start, end, first = locate(offsets, sequences, tokens, CHUNK)
    if first >= end:
        return
    channels, columns, cells, real, rate = _cells(a, WIDTH, SIZE, CHANNELS, BLOCK)
    bias = _row(dt_bias, 0, 0, first < end, channels, WIDTH)
    skips = _row(skip, 0, 0, first < end, channels, WIDTH)
    slot, index = first // CHUNK, state_index(forest, sequence)
    before, has_before = state_at(states, initial, slot, index, first > start, WIDTH * SIZE)
    state = tl.load(before + cells, mask_if(has_before, real), 0.0)
    for run in range(first, tl.minimum(first + CHUNK, end), RUN):
        outputs = ()  # stored after the run, so that its loads can all be in flight at once
        for i in tl.static_range(RUN):
            row = run + i
            live = row < end
            xs = _row(x, x_stride, row, live, channels, WIDTH)
            step = _step(_row(dt, dt_stride, row, live, channels, WIDTH) + bias, live, SOFTPLUS)
            bs = _row(b, b_stride, row, live, columns, SIZE)
            cs = _row(c, c_stride, row, live, columns, SIZE)
            state = tl.exp2(step[:, None] * rate) * state + (step * xs)[:, None] * bs[None, :]
            output = tl.sum(state * cs[None, :], 1) + skips * xs
            if gate is not None:
                gates = _row(gate, gate_stride, row, live, channels, WIDTH)
                output *= gates * sigmoid(gates)
            outputs = outputs + (output,)
        for i in tl.static_range(RUN):
            place = y + tl.cast(run + i, tl.int64) * WIDTH + channels
            tl.store(place, outputs[i], mask_if(run + i < end, channels < WIDTH))
    if final is not None:
        tl.store(
            final + sequence * WIDTH * SIZE + cells, state, mask_if(first + CHUNK >= end, real)
        )


@kernel
def _backward(
    offsets, sequences, tokens, forest, x, x_stride, dt, dt_stride, b, b_stride, c, c_stride,
    gate, gate_stride, dy, dy_stride, a, dt_bias, skip, states, initial, dstates, dfinal,
    marks, mark_totals, dx, ddt, dgate, dinitial, dbc, da, dskip, dbias,
    SOFTPLUS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, CHUNK: tl.constexpr,
    RUN: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sequence, start, end, first = locate(offsets, sequences, tokens, CHUNK)
    if first >= end:
        return
    channels, columns, cells, real, rate = _cells(a, WIDTH, SIZE, CHANNELS, BLOCK)
    bias = _row(dt_bias, 0, 0, first < end, channels, WIDTH)
    skips = _row(skip, 0, 0, first < end, channels, WIDTH)
    slot, index = first // CHUNK, state_index(forest, sequence)
    before, has_before = state_at(states, initial, slot, index, first > start, WIDTH * SIZE)
    after, has_after = state_at(
        dstates, dfinal, slot + 1, sequence, first + CHUNK < end, WIDTH * SIZE
    )
    dstate = tl.load(after + cells, mask_if(has_after, real), 0.0)
    drate, dskips, dbiases = tl.zeros_like(rate), tl.zeros_like(bias), tl.zeros_like(bias)
    dbc += tl.program_id(1).to(tl.int64) * tokens * 2 * SIZE + columns

    runs = (tl.minimum(end - first, CHUNK) + RUN - 1) // RUN
    for done in range(runs):
        run = first + (runs - 1 - done) * RUN
        total = _row(mark_totals, WIDTH, run // RUN, run > first, channels, WIDTH)
        state = tl.load(marks + run // RUN * WIDTH * SIZE + cells, mask_if(run > first, real), 0.0)
        state += tl.exp2(total[:, None] * rate) * tl.load(
            before + cells, mask_if(has_before, real), 0.0
        )
        history, inputs = (state,), ()
        for i in tl.static_range(RUN):
            row = run + i
            live = row < end
            xs = _row(x, x_stride, row, live, channels, WIDTH)
            raw = _row(dt, dt_stride, row, live, channels, WIDTH) + bias
            step = _step(raw, live, SOFTPLUS)
            bs = _row(b, b_stride, row, live, columns, SIZE)
            cs = _row(c, c_stride, row, live, columns, SIZE)
            gates = _row(gate, gate_stride, row, live, channels, WIDTH)
            grad = _row(dy, dy_stride, row, live, channels, WIDTH)
            state = tl.exp2(step[:, None] * rate) * state + (step * xs)[:, None] * bs[None, :]
            history = history + (state,)
            inputs = inputs + ((xs, raw, step, bs, cs, gates, grad),)
        for i in tl.static_range(RUN - 1, -1, -1):
            row = run + i
            live = row < end
            places, wanted = row * WIDTH + channels, mask_if(live, channels < WIDTH)
            xs, raw, step, bs, cs, gates, grad = inputs[i]
            if gate is not None:
                output = tl.sum(history[i + 1] * cs[None, :], 1) + skips * xs
                sig = sigmoid(gates)
                tl.store(dgate + places, grad * output * silu_grad(gates, sig), wanted)
                grad *= gates * sig
            dstate += grad[:, None] * cs[None, :]
            db = tl.sum(dstate * (step * xs)[:, None], 0)
            dc = tl.sum(history[i + 1] * grad[:, None], 0)
            tl.store(dbc + row * 2 * SIZE, db, mask_if(live, columns < SIZE))
            tl.store(dbc + row * 2 * SIZE + SIZE, dc, mask_if(live, columns < SIZE))
            dadded = tl.sum(dstate * bs[None, :], 1)
            dstate *= tl.exp2(step[:, None] * rate)
            dlog = dstate * history[i]
            drate += dlog * step[:, None]
            dstep = tl.where(live, tl.sum(dlog * rate, 1) * _LN_2 + dadded * xs, 0.0)
            if SOFTPLUS:
                dstep *= sigmoid(raw)
            tl.store(dx + places, dadded * step + grad * skips, wanted)
            tl.store(ddt + places, dstep, wanted)
            dskips += grad * xs
            dbiases += dstep

    part = tl.program_id(0).to(tl.int64) * WIDTH
    tl.store(da + part * SIZE + cells, drate, real)
    tl.store(dskip + part + channels, dskips, channels < WIDTH)
    tl.store(dbias + part + channels, dbiases, channels < WIDTH)
    if dinitial is not None:
        tl.store(dinitial + sequence * WIDTH * SIZE + cells, dstate, mask_if(first == start, real))


def _shape(a: Tensor) -> dict[str, int]:
    """A thread holds 16 cells of the state."""
    (width, size), block = a.shape, common.block(a.shape[1], 1)
    sizes = {"WIDTH": width, "SIZE": size, "CHUNK": CHUNK, "CHANNELS": CHANNELS, "BLOCK": block}
    return sizes | {"num_warps": common.block(CHANNELS * block // 512, 1, 8), "num_stages": 1}


def _through_empty(state: Tensor | None, offsets: Tensor, a: Tensor) -> Tensor:
    """A result that starts as `state`, since an empty sequence has no tile to write it."""
    return common.zeros(a, len(offsets) - 1, *a.shape) if state is None else state.clone()


def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, dt, a, b, c, skip, dt_bias, gate, initial, offsets, softplus, keep_state, parents = arguments
    refuse_states(parents, initial, keep_state)
    forest = describe(offsets, parents, x)
    batch, rows = (*common.ragged(offsets, x), forest), common.strided(x, dt, b, c, gate)
    rates, start = a.float().contiguous(), common.dense_floats(initial)
    shared, shape = (rates, common.dense(dt_bias)), _shape(a)
    grid = common.tiles(offsets, x, CHUNK), triton.cdiv(len(a), CHANNELS)
    states = common.floats(x, len(x) // CHUNK + 1, *a.shape)
    lasts = None
    if forest is not None:
        lasts, start = common.zeros(x, 2, len(forest), *a.shape)
    if len(x) > CHUNK or forest is not None:
        totals = common.floats(x, grid[0], len(a))
        _summarise[grid](
            *batch, *rows, None, 0, *shared, states, totals, lasts, None, None, None, None,
            softplus, RUN=RUN, **shape,
        )  # fmt: skip
        _carry[batch[1], grid[1]](
            *batch, rates, totals, states, start, lasts, None, None, None, **shape
        )
    y, final = common.like(x), _through_empty(start, offsets, a) if keep_state else None
    _scan[grid](
        *batch, *rows, *shared, common.dense(skip), states, start, y, final, softplus,
        RUN=RUN, **shape,
    )  # fmt: skip
    return y, common.floats(x, 0) if final is None else final


def backward(dy: Tensor, dfinal: Tensor | None, *arguments: Any) -> list[Tensor]:
    x, dt, a, b, c, skip, dt_bias, gate, initial, offsets, softplus, keep_state, parents = arguments
    refuse_states(parents, initial, keep_state)
    forest = describe(offsets, parents, x)
    batch, rows = (*common.ragged(offsets, x), forest), common.strided(x, dt, b, c, gate, dy)
    rates, start = a.float().contiguous(), common.dense_floats(initial)
    shared, shape, dfinal = (rates, common.dense(dt_bias)), _shape(a), common.dense_floats(dfinal)
    (tokens, width), size = x.shape, a.shape[1]
    tiles, blocks = common.tiles(offsets, x, CHUNK), triton.cdiv(width, CHANNELS)
    states, dstates = (common.floats(x, tokens // CHUNK + 1, width, size) for _ in range(2))
    marks = [common.floats(x, tokens // RUN + 1, width, count) for count in (size, 1)]
    totals = common.floats(x, tiles, width)
    lasts = dfirsts = None
    if forest is not None:
        lasts, start, dfirsts, dfinal = common.zeros(x, 4, len(forest), width, size)
    _summarise[tiles, blocks](
        *batch, *rows, *shared, states, totals, lasts, dstates, dfirsts, *marks, softplus,
        RUN=RUN, **shape,
    )  # fmt: skip
    _carry[batch[1], blocks](
        *batch, rates, totals, states, start, lasts, dstates, dfinal, dfirsts, **shape
    )

    dx, ddt, dgate = (None if part is None else common.like(part) for part in (x, dt, gate))
    dinitial = None if initial is None else _through_empty(dfinal, offsets, a)
    dbc = common.floats(x, blocks, tokens, 2 * size)
    sums = [common.zeros(x, tiles, *part) for part in (a.shape, (width,), (width,))]
    _backward[tiles, blocks](
        *batch, *rows, *shared, common.dense(skip), states, start, dstates, dfinal, *marks,
        dx, ddt, dgate, dinitial, dbc, *sums, softplus, RUN=RUN, **shape,
    )  # fmt: skip
    da, dskip, dbias, db, dc = (part.sum(0) for part in (*sums, *dbc.split(size, 2)))
    found = dx, ddt, da, db, dc, dskip, dbias, dgate, dinitial
    return common.gradients(*zip(arguments, found, strict=False))
