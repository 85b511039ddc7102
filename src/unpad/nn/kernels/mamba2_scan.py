"""Mamba-2's scan as matmuls over tiles. With u = step * x, D[t, s] the decay from token s to t,
and S the state [head size, state size] before a tile:

    y  = (D * c b^T) u + from_start (c S^T) + skip x
    S' = across S + (to_end u)^T b

`_carry` walks each sequence or tree and stores the state between its tiles, or in reverse the
state's gradient. The other kernels take one head of one tile.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from unpad.nn.kernels import common
from unpad.nn.kernels.common import (
    dot,
    edge_decays,
    kernel,
    locate,
    log_decay_gradients,
    mask_if,
    pair_decays,
    read,
    row_dots,
    sigmoid,
    softplus,
    span,
    state_at,
    write,
)
from unpad.nn.kernels.forest import (
    describe,
    load_state,
    refuse_states,
    state_index,
    store_state,
    tree_size,
)

CHUNK, BLOCK = 64, 64


@triton.jit
def _steps(dt, dt_stride, dt_bias, head, rows, live, dt_min, dt_max, SOFTPLUS: tl.constexpr):
    """Each token's step, 0 past the sequence's end, and its derivative by dt."""
    step = tl.load(dt + rows * dt_stride + head, live, 0.0).to(tl.float32)
    if dt_bias is not None:
        step += tl.load(dt_bias + head).to(tl.float32)
    slope = tl.where(live, 1.0, 0.0)
    if SOFTPLUS:
        slope *= sigmoid(step)
        step = softplus(step)
    clamped = tl.where(step < dt_min, dt_min, tl.where(step > dt_max, dt_max, step))
    return tl.where(live, clamped, 0.0), tl.where(clamped == step, slope, 0.0)


@kernel
def _carry(
    offsets, sequences, tokens, forest, x, x_stride, b, b_stride, dt, dt_stride, a, dt_bias,
    dt_min, dt_max, initial, states, final, REVERSE: tl.constexpr,
    SOFTPLUS: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr,
    SIZE: tl.constexpr, CHUNK: tl.constexpr, LANES: tl.constexpr, COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """In reverse, x and b stand for dy and c."""
    root, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    across: tl.constexpr = (SIZE + COLUMNS - 1) // COLUMNS
    lanes = tl.program_id(2) // across * LANES + tl.arange(0, LANES)
    columns = tl.program_id(2) % across * COLUMNS + tl.arange(0, COLUMNS)
    cells = (head * WIDTH + lanes[:, None]) * SIZE + columns[None, :]
    real, whole_size = (lanes < WIDTH)[:, None] & (columns < SIZE)[None, :], HEADS * WIDTH * SIZE
    rate = tl.load(a + head).to(tl.float32)
    segments = tree_size(forest, root)
    for done in range(segments):
        sequence = root + ((segments - 1 - done) if REVERSE else done)
        start, end = span(offsets, sequence, tokens)
        before = state_index(forest, sequence)
        state = load_state(initial, sequence if REVERSE else before, whole_size, cells, real)
        count = (end - start + CHUNK - 1) // CHUNK
        for i in range(count - (1 if final is None else 0)):
            first = start + ((count - 1 - i) if REVERSE else i) * CHUNK
            rows = first + tl.arange(0, CHUNK)
            live = rows < end
            step, _ = _steps(dt, dt_stride, dt_bias, head, rows, live, dt_min, dt_max, SOFTPLUS)
            from_start, to_end, whole = edge_decays(step * rate)
            factors = from_start if REVERSE else to_end * step
            xs = read(x + head * WIDTH, x_stride, rows, live, lanes, WIDTH) * factors[:, None]
            bs = read(b + head // GROUP * SIZE, b_stride, rows, live, columns, SIZE)
            state = state * whole + dot(tl.trans(xs), bs, PRECISION)
            place = states + (first // CHUNK + (0 if REVERSE else 1)) * whole_size
            tl.store(place + cells, state, mask_if(i < count - 1, real))
        store_state(forest, final, before if REVERSE else sequence, whole_size, cells, real, state)


@triton.jit
def _times_state(
    c, c_stride, state, rows, live, lanes, WIDTH: tl.constexpr, SIZE: tl.constexpr,
    COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    total = tl.zeros((rows.shape[0], lanes.shape[0]), tl.float32)
    for column in range(0, SIZE, COLUMNS):
        columns = column + tl.arange(0, COLUMNS)
        part = read(state, SIZE, lanes, lanes < WIDTH, columns, SIZE)
        total += dot(read(c, c_stride, rows, live, columns, SIZE), tl.trans(part), PRECISION)
    return total


@kernel
def _scan(
    offsets, sequences, tokens, forest, x, x_stride, b, b_stride, c, c_stride, dt, dt_stride, a,
    dt_bias, dt_min, dt_max, skip, states, initial, y,
    SOFTPLUS: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr,
    SIZE: tl.constexpr, CHUNK: tl.constexpr, LANES: tl.constexpr, COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    sequence, start, end, first = locate(offsets, sequences, tokens, CHUNK)
    if first >= end:
        return
    head, rows = tl.program_id(1), first + tl.arange(0, CHUNK)
    live, lanes = rows < end, tl.program_id(2) * LANES + tl.arange(0, LANES)
    b += head // GROUP * SIZE
    c += head // GROUP * SIZE
    step, _ = _steps(dt, dt_stride, dt_bias, head, rows, live, dt_min, dt_max, SOFTPLUS)
    logs = step * tl.load(a + head).to(tl.float32)
    mix = row_dots(c, c_stride, rows, end, b, b_stride, rows, end, SIZE, COLUMNS, PRECISION)
    xs = read(x + head * WIDTH, x_stride, rows, live, lanes, WIDTH)
    output = dot(mix * pair_decays(logs, CHUNK) * step[None, :], xs, PRECISION)
    if skip is not None:
        output += xs * tl.load(skip + head).to(tl.float32)
    index, whole_size = state_index(forest, sequence), HEADS * WIDTH * SIZE
    before, has_before = state_at(states, initial, first // CHUNK, index, first > start, whole_size)
    if has_before:
        before += head * WIDTH * SIZE
        carried = _times_state(
            c, c_stride, before, rows, live, lanes, WIDTH, SIZE, COLUMNS, PRECISION
        )
        output += carried * edge_decays(logs)[0][:, None]
    write(y + head * WIDTH, HEADS * WIDTH, rows, live, lanes, WIDTH, output)


@kernel
def _backward(
    offsets, sequences, tokens, forest, x, x_stride, b, b_stride, c, c_stride, dy, dy_stride,
    dt, dt_stride, a, dt_bias, dt_min, dt_max, skip, states, initial, dstates, dfinal,
    dx, ddt, db, dc, sums,
    SOFTPLUS: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr,
    SIZE: tl.constexpr, CHUNK: tl.constexpr, LANES: tl.constexpr, COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """db and dc have columns for each head; `sums` has a, skip and dt_bias for each tile."""
    sequence, start, end, first = locate(offsets, sequences, tokens, CHUNK)
    if first >= end:
        return
    head, rows = tl.program_id(1), first + tl.arange(0, CHUNK)
    live, slot, whole_size = rows < end, first // CHUNK, HEADS * WIDTH * SIZE
    x += head * WIDTH
    dy += head * WIDTH
    b += head // GROUP * SIZE
    c += head // GROUP * SIZE
    index = state_index(forest, sequence)
    before, has_before = state_at(states, initial, slot, index, first > start, whole_size)
    after, has_after = state_at(
        dstates, dfinal, slot + 1, sequence, first + CHUNK < end, whole_size
    )
    before += head * WIDTH * SIZE
    after += head * WIDTH * SIZE
    step, slope = _steps(dt, dt_stride, dt_bias, head, rows, live, dt_min, dt_max, SOFTPLUS)
    rate = tl.load(a + head).to(tl.float32)
    from_start, to_end, whole = edge_decays(step * rate)
    decays = pair_decays(step * rate, CHUNK)
    mix = row_dots(c, c_stride, rows, end, b, b_stride, rows, end, SIZE, COLUMNS, PRECISION)
    mix *= decays

    dmix = tl.zeros((CHUNK, CHUNK), tl.float32)
    dstep, dskip = tl.zeros_like(step), tl.zeros_like(step)
    for lane in range(0, WIDTH, LANES):
        lanes = lane + tl.arange(0, LANES)
        xs = read(x, x_stride, rows, live, lanes, WIDTH)
        grad = read(dy, dy_stride, rows, live, lanes, WIDTH)
        dmix += dot(grad, tl.trans(xs), PRECISION)
        du = dot(tl.trans(mix), grad, PRECISION)
        if has_after:
            du += to_end[:, None] * _times_state(
                b, b_stride, after, rows, live, lanes, WIDTH, SIZE, COLUMNS, PRECISION
            )
        dstep += tl.sum(du * xs, 1)
        du *= step[:, None]
        if skip is not None:
            dskip += tl.sum(grad * xs, 1)
            du += grad * tl.load(skip + head).to(tl.float32)
        write(dx + head * WIDTH, HEADS * WIDTH, rows, live, lanes, WIDTH, du)
    dmix *= step[None, :]
    pairs, ddots = dmix * mix, dmix * decays

    dstart, dend, dwhole = tl.zeros_like(step), tl.zeros_like(step), tl.zeros((LANES,), tl.float32)
    for column in range(0, SIZE, COLUMNS):
        columns = column + tl.arange(0, COLUMNS)
        dcs, dbs = tl.zeros((CHUNK, COLUMNS), tl.float32), tl.zeros((CHUNK, COLUMNS), tl.float32)
        for lane in range(0, WIDTH, LANES):
            lanes = lane + tl.arange(0, LANES)
            state = read(before, SIZE, lanes, mask_if(has_before, lanes < WIDTH), columns, SIZE)
            dstate = read(after, SIZE, lanes, mask_if(has_after, lanes < WIDTH), columns, SIZE)
            dcs += dot(read(dy, dy_stride, rows, live, lanes, WIDTH), state, PRECISION)
            dbs += dot(read(x, x_stride, rows, live, lanes, WIDTH), dstate, PRECISION)
            dwhole += tl.sum(state * dstate, 1)
        dcs *= from_start[:, None]
        dbs *= (to_end * step)[:, None]
        bs = read(b, b_stride, rows, live, columns, SIZE)
        cs = read(c, c_stride, rows, live, columns, SIZE)
        dstart += tl.sum(dcs * cs, 1)
        dend += tl.sum(dbs * bs, 1)
        dcs += dot(ddots, bs, PRECISION)
        dbs += dot(tl.trans(ddots), cs, PRECISION)
        write(dc + head * SIZE, HEADS * SIZE, rows, live, columns, SIZE, dcs)
        write(db + head * SIZE, HEADS * SIZE, rows, live, columns, SIZE, dbs)

    dlogs = log_decay_gradients(pairs, dstart, dend, CHUNK, PRECISION) + whole * tl.sum(dwhole, 0)
    dstep = (dstep + dlogs * rate) * slope
    tl.store(ddt + rows * HEADS + head, dstep, live)
    sums += tl.program_id(0).to(tl.int64) * 3 * HEADS + head
    tl.store(sums, tl.sum(dlogs * step, 0))
    tl.store(sums + HEADS, tl.sum(dskip, 0))
    tl.store(sums + 2 * HEADS, tl.sum(dstep, 0))


class _Call:
    """The arguments that all kernel launches for one call of the op share."""

    def __init__(self, *arguments: Any) -> None:
        x, dt, a, b, _, _, dt_bias, initial, offsets, groups = arguments[:10]
        dt_min, dt_max, softplus, keep_state, parents = arguments[10:]
        refuse_states(parents, initial, keep_state)
        self.heads, self.width, self.size = len(a), x.shape[1] // len(a), b.shape[1] // groups
        self.forest, self.keep_state = describe(offsets, parents, x), keep_state
        self.batch = *common.ragged(offsets, x), self.forest
        self.steps = *common.strided(dt), common.dense(a), common.dense(dt_bias), dt_min, dt_max
        precision = common.precision(x)
        # Matmul operands in f32 take more registers and shared memory.
        self.chunk, most = (
            size if precision == "bf16" else min(size, 32)
            for size in (common.scan_chunk(x, CHUNK), BLOCK)
        )
        lanes, columns = (common.block(size, most=most) for size in (self.width, self.size))
        self.tiles = common.tiles(offsets, x, self.chunk)
        self.blocks = triton.cdiv(self.width, lanes), triton.cdiv(self.size, columns)
        sizes = self.heads, self.heads // groups, self.width, self.size, self.chunk, lanes, columns
        self.shape = softplus, *sizes, precision

    def carry(
        self, x: Tensor, b: Tensor, initial: Tensor | None, keep: bool, reverse: bool = False
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The states between tiles, those that the sequences start from, and with `keep` each
        sequence's last one."""
        shape, sequences = (x.shape[1], self.size), self.batch[1]
        states = common.floats(x, len(x) // self.chunk + 1, *shape)
        initial = common.dense_floats(initial)
        final = common.floats(x, sequences, *shape) if keep else None
        if self.forest is not None:
            initial = final = common.zeros(x, sequences, *shape)
        _carry[sequences, self.heads, self.blocks[0] * self.blocks[1]](
            *self.batch, *common.strided(x, b), *self.steps, initial, states, final, reverse,
            *self.shape, num_stages=2,
        )  # fmt: skip
        return states, initial, final if keep else None


def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call, (x, _, _, b, c, skip, _, initial) = _Call(*arguments), arguments[:8]
    (states, initial, final), y = call.carry(x, b, initial, call.keep_state), common.like(x)
    _scan[call.tiles, call.heads, call.blocks[0]](
        *call.batch, *common.strided(x, b, c), *call.steps, common.dense(skip), states,
        initial, y, *call.shape, num_stages=1,
    )  # fmt: skip
    return y, common.floats(x, 0) if final is None else final


def backward(dy: Tensor, dfinal: Tensor | None, *arguments: Any) -> list[Tensor]:
    call, (x, dt, _, b, c, skip), groups = _Call(*arguments), arguments[:6], arguments[9]
    states, initial, _ = call.carry(x, b, arguments[7], False)
    dstates, dfinal, dinitial = call.carry(dy, c, dfinal, arguments[7] is not None, reverse=True)
    by_head = [common.operand(x, len(x), groups, call.heads // groups, call.size) for _ in "bc"]
    dx, ddt, sums = common.like(x), common.like(dt), common.zeros(x, call.tiles, 3, call.heads)
    _backward[call.tiles, call.heads](
        *call.batch, *common.strided(x, b, c, dy), *call.steps, common.dense(skip), states,
        initial, dstates, dfinal, dx, ddt, *by_head, sums, *call.shape, num_stages=1,
    )  # fmt: skip
    db, dc = (part.sum(2).flatten(1) for part in by_head)
    da, dskip, dbias = (part.sum(0) for part in sums.unbind(1))
    found = dx, ddt, da, db, dc, dskip, dbias, dinitial
    return common.gradients(*zip(arguments, found, strict=False))
