"""Gated DeltaNet as matmuls over tiles. With q and k normalised, w = sigmoid(beta), D[t, s] the
decay from token s to t, and S the state [key size, value size] before a tile:

    e  = inverse (v - from_start (k S)),  inverse = (1 + (D * k k^T below the diagonal) w)^-1
    y  = from_start (q S) + mix (w e),    mix = D * q k^T
    S' = across S + k^T (to_end w e)

`_prepare` computes each tile's inverse and mix, which need no state. `_recurrence` then goes
through each sequence or tree with some columns of a head's state in registers, and
`_recurrence_backward` goes back with their gradient. `_backward` takes one head of one tile, from
what those two stored.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from unpad.errors import UnsupportedError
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

CHUNK, BLOCK = 64, 32
LARGEST_KEY = 256  # a program holds every row of its columns of the state
_NORM_ROWS = 16


@triton.jit
def _key_head(head, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, TILED: tl.constexpr):
    return head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)


@triton.jit
def _gates(dt, beta, dt_bias, head, rows, live, HEADS: tl.constexpr):
    """Each token's step, its derivative by dt, and w. Past the sequence's end all are 0."""
    raw = tl.load(dt + rows * HEADS + head, live, 0.0).to(tl.float32)
    if dt_bias is not None:
        raw += tl.load(dt_bias + head).to(tl.float32)
    w = sigmoid(tl.load(beta + rows * HEADS + head, live, 0.0).to(tl.float32))
    on = tl.where(live, 1.0, 0.0)
    return softplus(raw) * on, sigmoid(raw) * on, w * on


@kernel
def _normalise(
    tokens, x, x_stride, grads, out, scale, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    TILED: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Scales each head to length `scale`. Given each value head's gradient, it runs backward."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, key_head, keys = rows < tokens, tl.program_id(1), tl.arange(0, KEYS)
    xs = read(x + key_head * SIZE, x_stride, rows, live, keys, SIZE)
    factors = tl.rsqrt(tl.sum(xs * xs, 1) + 1e-6)[:, None]
    result = xs * factors
    if grads is not None:
        grad = tl.zeros_like(xs)
        for i in range(HEADS // KEY_HEADS):
            head = key_head + i * KEY_HEADS if TILED else key_head * (HEADS // KEY_HEADS) + i
            grad += read(grads + head * SIZE, HEADS * SIZE, rows, live, keys, SIZE)
        result = (grad - result * tl.sum(grad * result, 1)[:, None]) * factors
    write(out + key_head * SIZE, KEY_HEADS * SIZE, rows, live, keys, SIZE, result * scale)


@kernel
def _prepare(
    offsets, sequences, tokens, forest, q, k, dt, beta, a, dt_bias, inverses, mixes,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, TILED: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    _, _, end, first = locate(offsets, sequences, tokens, CHUNK)
    if first >= end:
        return
    head, order = tl.program_id(1), tl.arange(0, CHUNK)
    rows = first + order
    live, column = rows < end, _key_head(head, HEADS, KEY_HEADS, TILED) * SIZE
    step, _slope, w = _gates(dt, beta, dt_bias, head, rows, live, HEADS)
    decays = pair_decays(step * tl.load(a + head).to(tl.float32), CHUNK)
    stride: tl.constexpr = KEY_HEADS * SIZE
    q, k = q + column, k + column
    qk = row_dots(q, stride, rows, end, k, stride, rows, end, SIZE, BLOCK, PRECISION)
    write(mixes + head * CHUNK, HEADS * CHUNK, rows, live, order, CHUNK, decays * qk)
    kk = row_dots(k, stride, rows, end, k, stride, rows, end, SIZE, BLOCK, PRECISION)
    lower = tl.where(order[:, None] > order[None, :], decays * kk * w[None, :], 0.0)

    # Inverts blocks on the diagonal that double in size. A power series would cancel badly.
    apart = order[:, None] ^ order[None, :]
    inverse = tl.where(apart == 0, 1.0, 0.0) - tl.where(apart == 1, lower, 0.0)
    finer: tl.constexpr = "tf32" if PRECISION == "bf16" else PRECISION
    size = head * 0 + 2
    while size < CHUNK:
        corners = tl.where((apart >= size) & (apart < 2 * size), lower, 0.0)
        inverse -= dot(dot(inverse, corners, finer), inverse, finer)
        size *= 2
    write(inverses + head * CHUNK, HEADS * CHUNK, rows, live, order, CHUNK, inverse)


@triton.jit
def _cells(keys, SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """This program's columns of a head, their places in a state, and which of those exist."""
    lanes = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    cells = (tl.program_id(1) * SIZE + keys[:, None]) * WIDTH + lanes[None, :]
    return lanes, cells, (keys < SIZE)[:, None] & (lanes < WIDTH)[None, :]


@kernel
def _recurrence(
    offsets, sequences, tokens, forest, q, k, dt, beta, a, dt_bias, inverses, mixes, v, v_stride,
    initial, y, final, errors, states, KEYS: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, TILED: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Writes y, or without it the errors and states that backward needs."""
    head, order, keys = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, KEYS)
    column, rate = _key_head(head, HEADS, KEY_HEADS, TILED) * SIZE, tl.load(a + head).to(tl.float32)
    lanes, cells, real = _cells(keys, SIZE, WIDTH, BLOCK)
    root, whole_size = tl.program_id(0).to(tl.int64), HEADS * SIZE * WIDTH
    for done in range(tree_size(forest, root)):
        sequence = root + done
        start, end = span(offsets, sequence, tokens)
        state = load_state(initial, state_index(forest, sequence), whole_size, cells, real)
        for i in range((end - start + CHUNK - 1) // CHUNK):
            first = start + i * CHUNK
            rows = first + order
            live = rows < end
            step, _, w = _gates(dt, beta, dt_bias, head, rows, live, HEADS)
            from_start, to_end, whole = edge_decays(step * rate)
            ks = read(k + column, KEY_HEADS * SIZE, rows, live, keys, SIZE)
            error = read(v + head * WIDTH, v_stride, rows, live, lanes, WIDTH)
            error -= from_start[:, None] * dot(ks, state, PRECISION)
            inverse = read(inverses + head * CHUNK, HEADS * CHUNK, rows, live, order, CHUNK)
            error = dot(inverse, error, PRECISION)
            if y is None:
                write(errors + head * WIDTH, HEADS * WIDTH, rows, live, lanes, WIDTH, error)
                tl.store(states + first // CHUNK * whole_size + cells, state, mask_if(i > 0, real))
            else:
                qs = read(q + column, KEY_HEADS * SIZE, rows, live, keys, SIZE)
                mix = read(mixes + head * CHUNK, HEADS * CHUNK, rows, live, order, CHUNK)
                output = from_start[:, None] * dot(qs, state, PRECISION)
                output += dot(mix, error * w[:, None], PRECISION)
                write(y + head * WIDTH, HEADS * WIDTH, rows, live, lanes, WIDTH, output)
            state = state * whole + dot(tl.trans(ks), error * (w * to_end)[:, None], PRECISION)
        store_state(forest, final, sequence, whole_size, cells, real, state)


@kernel
def _recurrence_backward(
    offsets, sequences, tokens, forest, q, k, dt, beta, a, dt_bias, inverses, mixes, dy, dy_stride,
    dfinal, dv, dinitial, dstates, KEYS: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, TILED: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    head, order, keys = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, KEYS)
    column, rate = _key_head(head, HEADS, KEY_HEADS, TILED) * SIZE, tl.load(a + head).to(tl.float32)
    lanes, cells, real = _cells(keys, SIZE, WIDTH, BLOCK)
    root, whole_size = tl.program_id(0).to(tl.int64), HEADS * SIZE * WIDTH
    segments = tree_size(forest, root)
    for done in range(segments):
        sequence = root + segments - 1 - done
        start, end = span(offsets, sequence, tokens)
        dstate = load_state(dfinal, sequence, whole_size, cells, real)
        count = (end - start + CHUNK - 1) // CHUNK
        for i in range(count):
            first = start + (count - 1 - i) * CHUNK
            rows = first + order
            live = rows < end
            step, _, w = _gates(dt, beta, dt_bias, head, rows, live, HEADS)
            from_start, to_end, whole = edge_decays(step * rate)
            ks = read(k + column, KEY_HEADS * SIZE, rows, live, keys, SIZE)
            grad = read(dy + head * WIDTH, dy_stride, rows, live, lanes, WIDTH)
            mix = read(mixes + head * CHUNK, HEADS * CHUNK, rows, live, order, CHUNK)
            du = dot(tl.trans(mix), grad, PRECISION) + to_end[:, None] * dot(ks, dstate, PRECISION)
            inverse = read(inverses + head * CHUNK, HEADS * CHUNK, rows, live, order, CHUNK)
            derror = dot(tl.trans(inverse), du * w[:, None], PRECISION)
            write(dv + head * WIDTH, HEADS * WIDTH, rows, live, lanes, WIDTH, derror)
            qs = read(q + column, KEY_HEADS * SIZE, rows, live, keys, SIZE)
            dstate = dstate * whole + dot(tl.trans(qs), grad * from_start[:, None], PRECISION)
            dstate -= dot(tl.trans(ks), derror * from_start[:, None], PRECISION)
            place = dstates + first // CHUNK * whole_size
            tl.store(place + cells, dstate, mask_if(first > start, real))
        before = state_index(forest, sequence)
        store_state(forest, dinitial, before, whole_size, cells, real, dstate)


@kernel
def _backward(
    offsets, sequences, tokens, forest, q, k, dt, beta, a, dt_bias, mixes, dy, dy_stride, errors,
    dv, states, initial, dstates, dfinal, dq, dk, ddt, dbeta, sums,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, TILED: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """dq and dk have columns for each value head; `sums` has a and dt_bias for each tile."""
    sequence, start, end, first = locate(offsets, sequences, tokens, CHUNK)
    if first >= end:
        return
    head, order = tl.program_id(1), tl.arange(0, CHUNK)
    rows = first + order
    live, slot, whole_size = rows < end, first // CHUNK, HEADS * SIZE * WIDTH
    q += _key_head(head, HEADS, KEY_HEADS, TILED) * SIZE
    k += _key_head(head, HEADS, KEY_HEADS, TILED) * SIZE
    dy += head * WIDTH
    dv += head * WIDTH
    errors += head * WIDTH
    index = state_index(forest, sequence)
    before, has_before = state_at(states, initial, slot, index, first > start, whole_size)
    after, has_after = state_at(
        dstates, dfinal, slot + 1, sequence, first + CHUNK < end, whole_size
    )
    before += head * SIZE * WIDTH
    after += head * SIZE * WIDTH
    step, slope, w = _gates(dt, beta, dt_bias, head, rows, live, HEADS)
    rate = tl.load(a + head).to(tl.float32)
    from_start, to_end, whole = edge_decays(step * rate)

    dmix, dlower = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    dw = tl.zeros_like(step)
    for lane in range(0, WIDTH, BLOCK):
        lanes = lane + tl.arange(0, BLOCK)
        error = read(errors, HEADS * WIDTH, rows, live, lanes, WIDTH)
        derror = read(dv, HEADS * WIDTH, rows, live, lanes, WIDTH)
        dmix += dot(read(dy, dy_stride, rows, live, lanes, WIDTH), tl.trans(error), PRECISION)
        dlower += dot(derror, tl.trans(error), PRECISION)
        dw += tl.sum(derror * error, 1)
    tl.store(dbeta + rows * HEADS + head, dw * (1 - w), live)
    decays = pair_decays(step * rate, CHUNK)
    dmix *= w[None, :]
    dqk = dmix * decays
    dkk = tl.where(order[:, None] > order[None, :], -dlower * w[None, :] * decays, 0.0)
    pairs = dmix * read(mixes + head * CHUNK, HEADS * CHUNK, rows, live, order, CHUNK)
    stride: tl.constexpr = KEY_HEADS * SIZE
    pairs += dkk * row_dots(k, stride, rows, end, k, stride, rows, end, SIZE, BLOCK, PRECISION)
    dkk += tl.trans(dkk)

    dstart, dend, dwhole = tl.zeros_like(step), tl.zeros_like(step), tl.zeros((BLOCK,), tl.float32)
    for key in range(0, SIZE, BLOCK):
        keys = key + tl.arange(0, BLOCK)
        dqs = tl.zeros((CHUNK, BLOCK), tl.float32)
        dread, dwritten = tl.zeros_like(dqs), tl.zeros_like(dqs)
        if has_before | has_after:
            for lane in range(0, WIDTH, BLOCK):
                lanes = lane + tl.arange(0, BLOCK)
                state = read(before, WIDTH, keys, mask_if(has_before, keys < SIZE), lanes, WIDTH)
                dstate = read(after, WIDTH, keys, mask_if(has_after, keys < SIZE), lanes, WIDTH)
                grad = read(dy, dy_stride, rows, live, lanes, WIDTH)
                dqs += dot(grad, tl.trans(state), PRECISION)
                grad = read(dv, HEADS * WIDTH, rows, live, lanes, WIDTH)
                dread += dot(grad, tl.trans(state), PRECISION)
                error = read(errors, HEADS * WIDTH, rows, live, lanes, WIDTH)
                dwritten += dot(error, tl.trans(dstate), PRECISION)
                dwhole += tl.sum(state * dstate, 1)
        dqs *= from_start[:, None]
        dread *= -from_start[:, None]
        dwritten *= (to_end * w)[:, None]
        qs = read(q, KEY_HEADS * SIZE, rows, live, keys, SIZE)
        ks = read(k, KEY_HEADS * SIZE, rows, live, keys, SIZE)
        dstart += tl.sum(dqs * qs + dread * ks, 1)
        dend += tl.sum(dwritten * ks, 1)
        dqs += dot(dqk, ks, PRECISION)
        dks = dread + dwritten + dot(tl.trans(dqk), qs, PRECISION) + dot(dkk, ks, PRECISION)
        write(dq + head * SIZE, HEADS * SIZE, rows, live, keys, SIZE, dqs)
        write(dk + head * SIZE, HEADS * SIZE, rows, live, keys, SIZE, dks)

    dlogs = log_decay_gradients(pairs, dstart, dend, CHUNK, PRECISION) + whole * tl.sum(dwhole, 0)
    tl.store(ddt + rows * HEADS + head, dlogs * rate * slope, live)
    sums += tl.program_id(0).to(tl.int64) * 2 * HEADS + head
    tl.store(sums, tl.sum(dlogs * step, 0))
    tl.store(sums + HEADS, tl.sum(dlogs * rate * slope, 0))


class _Call:
    """What forward and backward share. The constructor normalises q and k and runs `_prepare`."""

    def __init__(self, *arguments: Any) -> None:
        v, q, k, dt, a, beta, dt_bias, initial, offsets, size, tiled, keep, parents = arguments
        refuse_states(parents, initial, keep)
        if size > LARGEST_KEY:
            raise UnsupportedError(f"on a GPU, key_size is at most {LARGEST_KEY}, not {size}")
        self.heads, self.size, self.keys = len(a), size, common.block(size)
        self.initial, precision = common.dense_floats(initial), common.precision(v)
        # Matmul operands in f32, and large keys, take more registers and shared memory.
        self.chunk = common.scan_chunk(v, max(CHUNK >> (precision != "bf16") + (size > 128), 16))
        self.tiles, width = common.tiles(offsets, v, self.chunk), v.shape[1] // len(a)
        self.state = len(a) * size, width
        self.recurrence_grid = len(offsets) - 1, len(a), triton.cdiv(width, BLOCK)
        self.grouping = len(a), k.shape[1] // size, tiled, size
        self.shape = *self.grouping, width, self.chunk, BLOCK, precision
        self.forest = describe(offsets, parents, v)
        self.final = common.floats(v, len(offsets) - 1, *self.state) if keep else None
        if self.forest is not None:
            self.initial = self.final = common.zeros(v, len(offsets) - 1, *self.state)
        self.inputs = (
            *common.ragged(offsets, v),
            self.forest,
            self.normalise(q, None, common.operand(v, *q.shape), size**-0.5),
            self.normalise(k, None, common.operand(v, *k.shape), 1.0),
            *map(common.dense, (dt, beta, a, dt_bias)),
        )
        self.matrices = [common.operand(v, len(v), len(a), self.chunk) for _ in range(2)]
        _prepare[self.tiles, len(a)](*self.inputs, *self.matrices, *self.shape, num_stages=1)

    def normalise(self, x: Tensor, grads: Tensor | None, out: Tensor, scale: float) -> Tensor:
        _normalise[triton.cdiv(len(x), _NORM_ROWS), self.grouping[1]](
            len(x), *common.strided(x), grads, out, scale, *self.grouping, _NORM_ROWS, self.keys
        )
        return out

    def recur(self, function: Any, rows: Tensor, *others: Tensor | None) -> None:
        function[self.recurrence_grid](
            *self.inputs, *self.matrices, *common.strided(rows), *others, self.keys, *self.shape,
            num_stages=1,
        )  # fmt: skip


def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call, v, y = _Call(*arguments), arguments[0], common.like(arguments[0])
    call.recur(_recurrence, v, call.initial, y, call.final, None, None)
    return y, common.floats(v, 0) if call.final is None or call.forest is not None else call.final


def backward(dy: Tensor, dfinal: Tensor | None, *arguments: Any) -> list[Tensor]:
    call, (v, q, k, dt, _, beta) = _Call(*arguments), arguments[:6]
    states, dstates = (common.floats(v, len(v) // call.chunk + 1, *call.state) for _ in range(2))
    errors, dv = common.operand(v, *v.shape), common.operand(v, *v.shape)
    dfinal = common.dense_floats(dfinal)
    dinitial, final = None if call.initial is None else common.like(call.initial), None
    if call.forest is not None and dinitial is not None:
        dfinal, final = dinitial.zero_(), call.final
    call.recur(_recurrence, v, call.initial, None, final, errors, states)
    call.recur(_recurrence_backward, dy, dfinal, dv, dinitial, dstates)
    dq, dk = (common.floats(v, len(v), call.heads * call.size) for _ in "qk")
    ddt, dbeta = common.like(dt), common.like(beta)
    sums = common.zeros(v, call.tiles, 2, call.heads)
    _backward[call.tiles, call.heads](
        *call.inputs, call.matrices[1], *common.strided(dy), errors, dv, states, call.initial,
        dstates, dfinal, dq, dk, ddt, dbeta, sums, *call.shape, num_stages=1,
    )  # fmt: skip
    dq = call.normalise(q, dq, common.like(q), call.size**-0.5)
    dk = call.normalise(k, dk, common.like(k), 1.0)
    da, dbias = (part.sum(0) for part in sums.unbind(1))
    found = dv, dq, dk, ddt, da, dbeta, dbias, dinitial
    return common.gradients(*zip(arguments, found, strict=False))
