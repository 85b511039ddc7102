"""Causal attention within sequences, with an online softmax and no mask in memory.

A program takes a tile of queries, or in backward of keys, and BLOCK columns of one head. A wider
head is shared by several programs, each of which recomputes the scores. PyTorch's variable-length
FlashAttention kernel runs instead where `suits_torch` allows.

In a forest, a tile of queries goes on to its ancestors' keys, and a tile of keys to its
descendants' queries. `shift` moves the keys' rows to where they would be in the queries' sequence.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from unpad.nn.kernels import common
from unpad.nn.kernels.common import dot, kernel, locate, mask_if, read, row_dots, span, write
from unpad.nn.kernels.forest import describe, origin, parent_of, subtree_size

CHUNK, BLOCK = 64, 128
_MASKED = tl.constexpr(-1e30)  # finite, so that a row with only masked keys so far is not NaN


@triton.jit
def _scores(dots, queries, keys, live, head, slopes, scale, window):
    distance = queries.to(tl.int32) - keys.to(tl.int32)
    scores = dots * scale
    if slopes is not None:
        scores -= tl.load(slopes + head) * distance
    return tl.where((distance >= 0) & (distance < window) & live, scores, _MASKED)


@triton.jit
def _visible(offsets, tokens, forest, own, segment, first, window, CHUNK: tl.constexpr):
    """The span of `segment` that the tile at row `first` of `own` can see, and its shift."""
    start, end = span(offsets, segment, tokens)
    shift = origin(forest, own) - origin(forest, segment)
    first -= shift
    return tl.maximum(start, first + 1 - window), tl.minimum(end, first + CHUNK), shift


@triton.jit
def _hash(bits):
    bits = (bits ^ (bits >> 15)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits ^ (bits >> 15)


@triton.jit
def _dropout(values, queries, keys, head, seed, dropout):
    """Applies dropout with the same hash as `packed_reference.dropout_draws`."""
    if seed is not None:
        bits = _hash(_hash((tl.load(seed) + head).to(tl.uint32)) + queries.to(tl.uint32))
        bits = _hash(bits ^ (keys * 0x9E3779B1).to(tl.uint32))
        draws = (bits >> 8).to(tl.float32) * (1 / 16777216)
        values = tl.where(draws >= dropout, values / (1 - dropout), 0.0)
    return values


@triton.jit(do_not_specialize=["sequences", "tokens", "window"])
def _attend(
    offsets, sequences, tokens, forest, q, q_stride, k, k_stride, v, v_stride, slopes, seed, scale,
    window, dropout, y, log_sums, HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    own, _, end, first = locate(offsets, sequences, tokens, CHUNK)
    if first >= end:
        return
    head, rows = tl.program_id(1), first + tl.arange(0, CHUNK)
    columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    q += head * SIZE
    k += head // GROUP * SIZE
    v += head // GROUP * SIZE
    row_max, total = tl.full((CHUNK,), _MASKED, tl.float32), tl.zeros((CHUNK,), tl.float32)
    output = tl.zeros((CHUNK, BLOCK), tl.float32)
    segment = own
    while segment >= 0:
        start, stop, shift = _visible(offsets, tokens, forest, own, segment, first, window, CHUNK)
        for key in range(start, stop, CHUNK):
            keys = key + tl.arange(0, CHUNK).to(tl.int64)
            live, moved = (rows < end)[:, None] & (keys < stop)[None, :], keys[None, :] + shift
            dots = row_dots(q, q_stride, rows, end, k, k_stride, keys, stop, SIZE, BLOCK, PRECISION)
            scores = _scores(dots, rows[:, None], moved, live, head, slopes, scale, window)
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            probs, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
            row_max, total = new_max, total * rescale + tl.sum(probs, 1)
            probs = _dropout(probs, rows[:, None], keys[None, :], head, seed, dropout)
            values = read(v, v_stride, keys, keys < stop, columns, SIZE)
            output = output * rescale[:, None] + dot(probs, values, PRECISION)
        segment = parent_of(forest, segment)
    write(y + head * SIZE, HEADS * SIZE, rows, rows < end, columns, SIZE, output / total[:, None])
    wanted = mask_if(tl.program_id(2) == 0, rows < end)
    tl.store(log_sums + rows * HEADS + head, row_max + tl.log(total), wanted)


@kernel
def _row_deltas(
    tokens, y, y_stride, dy, dy_stride, deltas, HEADS: tl.constexpr, SIZE: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """y . dy for each head, which softmax's backward subtracts from each score's gradient."""
    head, rows = tl.program_id(1), tl.program_id(0).to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
    total = tl.zeros((CHUNK,), tl.float32)
    for column in range(0, SIZE, BLOCK):
        columns = column + tl.arange(0, BLOCK)
        grad = read(dy + head * SIZE, dy_stride, rows, rows < tokens, columns, SIZE)
        total += tl.sum(
            grad * read(y + head * SIZE, y_stride, rows, rows < tokens, columns, SIZE), 1
        )
    tl.store(deltas + rows * HEADS + head, total, rows < tokens)


@triton.jit(do_not_specialize=["sequences", "tokens", "window"])
def _backward_queries(
    offsets, sequences, tokens, forest, q, q_stride, k, k_stride, v, v_stride, slopes, seed, scale,
    window, dropout, dy, dy_stride, log_sums, deltas, dq,
    HEADS: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    own, _, end, first = locate(offsets, sequences, tokens, CHUNK)
    if first >= end:
        return
    head, rows = tl.program_id(1), first + tl.arange(0, CHUNK)
    columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    q += head * SIZE
    dy += head * SIZE
    k += head // GROUP * SIZE
    v += head // GROUP * SIZE
    log_sum = tl.load(log_sums + rows * HEADS + head, rows < end, 0.0)[:, None]
    delta = tl.load(deltas + rows * HEADS + head, rows < end, 0.0)[:, None]
    total = tl.zeros((CHUNK, BLOCK), tl.float32)
    segment = own
    while segment >= 0:
        start, stop, shift = _visible(offsets, tokens, forest, own, segment, first, window, CHUNK)
        for key in range(start, stop, CHUNK):
            keys = key + tl.arange(0, CHUNK).to(tl.int64)
            live, moved = (rows < end)[:, None] & (keys < stop)[None, :], keys[None, :] + shift
            dots = row_dots(q, q_stride, rows, end, k, k_stride, keys, stop, SIZE, BLOCK, PRECISION)
            scores = _scores(dots, rows[:, None], moved, live, head, slopes, scale, window)
            dprobs = row_dots(
                dy, dy_stride, rows, end, v, v_stride, keys, stop, SIZE, BLOCK, PRECISION
            )
            dprobs = _dropout(dprobs, rows[:, None], keys[None, :], head, seed, dropout)
            dscores = tl.exp(scores - log_sum) * (dprobs - delta)
            total += dot(dscores, read(k, k_stride, keys, keys < stop, columns, SIZE), PRECISION)
        segment = parent_of(forest, segment)
    write(dq + head * SIZE, HEADS * SIZE, rows, rows < end, columns, SIZE, total * scale)


@triton.jit(do_not_specialize=["sequences", "tokens", "window"])
def _backward_keys(
    offsets, sequences, tokens, forest, q, q_stride, k, k_stride, v, v_stride, slopes, seed, scale,
    window, dropout, dy, dy_stride, log_sums, deltas, dk, dv,
    HEADS: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    sequence, _, end, first = locate(offsets, sequences, tokens, CHUNK)
    if first >= end:
        return
    own, keys = tl.program_id(1) * SIZE, first + tl.arange(0, CHUNK)
    columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    dks, dvs = tl.zeros((CHUNK, BLOCK), tl.float32), tl.zeros((CHUNK, BLOCK), tl.float32)
    for i in range(subtree_size(forest, sequence) * GROUP):
        segment, head = sequence + i // GROUP, tl.program_id(1) * GROUP + i % GROUP
        start, stop = span(offsets, segment, tokens)
        shift = origin(forest, segment) - origin(forest, sequence)
        qs, dys, moved = q + head * SIZE, dy + head * SIZE, keys[:, None] + shift
        last = tl.minimum(first + shift + CHUNK - 1 + window, stop)
        for row in range(tl.maximum(first + shift, start), last, CHUNK):
            rows = row + tl.arange(0, CHUNK).to(tl.int64)
            live = rows < stop
            dots = row_dots(
                k + own, k_stride, keys, end, qs, q_stride, rows, stop, SIZE, BLOCK, PRECISION
            )
            both = (keys < end)[:, None] & live[None, :]
            scores = _scores(dots, rows[None, :], moved, both, head, slopes, scale, window)
            probs = tl.exp(scores - tl.load(log_sums + rows * HEADS + head, live, 0.0)[None, :])
            used = _dropout(probs, rows[None, :], keys[:, None], head, seed, dropout)
            dvs += dot(used, read(dys, dy_stride, rows, live, columns, SIZE), PRECISION)
            dused = row_dots(
                v + own, v_stride, keys, end, dys, dy_stride, rows, stop, SIZE, BLOCK, PRECISION
            )
            delta = tl.load(deltas + rows * HEADS + head, live, 0.0)[None, :]
            dscores = used * dused - probs * delta
            dks += dot(dscores, read(qs, q_stride, rows, live, columns, SIZE), PRECISION)
    write(dk + own, HEADS // GROUP * SIZE, keys, keys < end, columns, SIZE, dks * scale)
    write(dv + own, HEADS // GROUP * SIZE, keys, keys < end, columns, SIZE, dvs)


class _Call:
    """The arguments that all kernel launches for one call of the op share."""

    def __init__(self, *arguments: Any) -> None:
        q, k, v, offsets, slopes, seed, size, scale, window, dropout, parents = arguments
        self.heads, self.kv_heads = q.shape[1] // size, k.shape[1] // size
        precision = common.precision(q)
        # Matmul operands in f32 take more registers and shared memory.
        self.chunk = CHUNK if precision == "bf16" else min(CHUNK, 32)
        self.block = common.block(size, most=BLOCK)
        self.tiles, self.parts = common.tiles(offsets, q, self.chunk), triton.cdiv(size, self.block)
        options = common.dense(slopes), seed, scale, min(window or len(q), len(q)), dropout
        forest = describe(offsets, parents, q)
        self.inputs = *common.ragged(offsets, q), forest, *common.strided(q, k, v), *options
        group = self.heads // self.kv_heads
        self.shape = self.heads, group, size, self.chunk, self.block, precision
        # On Hopper, a pipelined loop goes on while wgmma still reads the probabilities' registers,
        # which ptxas before 13.3 may overwrite (triton-lang/triton#9433).
        self.stages = 2 if precision == "bf16" and size <= 64 and not common.on_hopper(q) else 1

    def launch(self, function: Any, heads: int, *others: Any) -> None:
        grid = self.tiles, heads, self.parts
        function[grid](*self.inputs, *others, *self.shape, num_stages=self.stages)


def suits_torch(*arguments: Any) -> bool:
    """PyTorch's kernel sizes its grid by the longest sequence, which only the device knows.

    The number of tokens stands in for that, which wastes little if sequences are few and long.
    """
    q, k, v, offsets, slopes, seed, size, *_, parents = arguments
    return bool(
        q.is_cuda
        and q.dtype == k.dtype == v.dtype
        and q.dtype in (torch.bfloat16, torch.float16)
        and parents is None
        and slopes is None
        and seed is None
        and size % 8 == 0
        and size <= 128
        and 64 * (len(offsets) - 1) ** 2 <= len(q)
        and torch.backends.cuda.is_flash_attention_available()
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(q.device) >= (8, 0)
        and not torch.are_deterministic_algorithms_enabled()  # its backward uses atomics
    )


def _by_head(size: int, *matrices: Tensor) -> list[Tensor]:
    """PyTorch's kernel loads 16 bytes at a time."""
    aligned = (
        x.clone(memory_format=torch.contiguous_format)
        if x.stride(1) != 1 or x.stride(0) % 8 or x.data_ptr() % 16
        else x
        for x in matrices
    )
    return [torch.unflatten(x, 1, (-1, size)) for x in aligned]


def _torch_options(*arguments: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    q, _, _, offsets, _, _, _, scale, window, *_ = arguments
    offsets = offsets.clamp(0, len(q)).cummax(0).values  # as safe as our kernels
    options = {"scale": scale}
    if 0 < window < len(q):
        options |= {"window_size_left": window - 1, "window_size_right": 0}
    return (offsets, offsets, len(q), len(q), 0.0, True), options


def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    q, size = arguments[0], arguments[6]
    if suits_torch(*arguments):
        ragged, options = _torch_options(*arguments)
        y, log_sums, *_ = torch.ops.aten._flash_attention_forward(
            *_by_head(size, *arguments[:3]), *ragged, False, **options
        )
        return y.flatten(1).contiguous(), log_sums.T.contiguous()
    call = _Call(*arguments)
    y, log_sums = common.like(q), common.floats(q, len(q), call.heads)
    call.launch(_attend, call.heads, y, log_sums)
    return y, log_sums


def backward(dy: Tensor, y: Tensor, log_sums: Tensor, *arguments: Any) -> list[Tensor]:
    (q, k, v), size = arguments[:3], arguments[6]
    if suits_torch(*arguments):
        ragged, options = _torch_options(*arguments)
        no_rng = q.new_empty(2, dtype=torch.uint64), q.new_empty(0)
        found = torch.ops.aten._flash_attention_backward(
            *_by_head(size, dy, q, k, v, y), log_sums.T.contiguous(), *ragged, *no_rng, **options
        )
        return [grad.flatten(1).contiguous() for grad in found]
    call, deltas = _Call(*arguments), common.like(log_sums)
    _row_deltas[triton.cdiv(len(q), call.chunk), call.heads](
        len(q), *common.strided(y, dy), deltas, call.heads, size, call.chunk, call.block
    )
    saved, (dq, dk, dv) = (*common.strided(dy), log_sums, deltas), map(common.like, (q, k, v))
    call.launch(_backward_queries, call.heads, *saved, dq)
    call.launch(_backward_keys, call.kv_heads, *saved, dk, dv)
    return [dq, dk, dv]
