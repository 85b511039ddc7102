"""Paged, ragged attention. The mask is computed from positions, and never stored.

A program takes a tile of queries that read the same keys: up to 64 rows of one head in prefill,
or all the heads of one KV head in a decode row. Decode rows are too few to fill the GPU, so their
keys are split between programs, whose partial results a second kernel merges.

A latent key is read once, in two blocks: the columns that are also its value, and the rest. One
block of 576 columns would be padded to 1,024.

An 8-bit cache is scaled to the queries' type as it is read.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from unpad.backends.torch import paged
from unpad.backends.torch.context import StepContext
from unpad.backends.torch.kernels.common import PAGE, as_block, blocks, load_heads, padded
from unpad.backends.torch.pools import SCALED_COLUMNS, Pages
from unpad.backends.torch.steps import TILE_ROWS
from unpad.graph import KVCache, ops
from unpad.nn import reference
from unpad.nn.registry import kernel

LOG2_E = tl.constexpr(1.4426950408889634)
SCALED = tl.constexpr(SCALED_COLUMNS)
MAX_SPLITS = 64
_PROGRAMS_PER_PROCESSOR = 4
_MERGED_COLUMNS = 64


class Shape(NamedTuple):
    queries: int  # in each program
    keys: int  # in each iteration
    warps: int
    stages: int


@triton.jit
def store_heads(pool, scales, slot, x, real, SIZE: tl.constexpr):
    """`slot` and `real` are columns, with an entry for each row of x."""
    if scales is not None:
        grouped = tl.reshape(x, (x.shape[0], x.shape[1] // SCALED, SCALED))
        scale = tl.max(tl.abs(grouped), 2) / 127
        x = tl.reshape(tl.floor(grouped / tl.maximum(scale, 1e-30)[:, :, None] + 0.5), x.shape)
        index = tl.arange(0, x.shape[1] // SCALED)[None, :]
        place = slot * ((SIZE + SCALED - 1) // SCALED) + index
        tl.store(scales + place, scale, real & (index * SCALED < SIZE))
    column = tl.arange(0, x.shape[1])[None, :]
    tl.store(pool + slot * SIZE + column, x, real & (column < SIZE))


@triton.jit
def load_cached(
    pool, scales, slot, real, SIZE: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
):
    """The first COLUMNS of the heads that store_heads stored."""
    column = tl.arange(0, BLOCK)[None, :]
    x = tl.load(pool + slot * SIZE + column, real & (column < COLUMNS), 0)
    if scales is not None:
        index = tl.arange(0, BLOCK // SCALED)[None, :]
        place = slot * ((SIZE + SCALED - 1) // SCALED) + index
        scale = tl.load(scales + place, real & (index * SCALED < COLUMNS), 0)
        factors = tl.broadcast_to(scale[:, :, None], (x.shape[0], BLOCK // SCALED, SCALED))
        x = x.to(tl.float32) * tl.reshape(factors, x.shape)
    return x


@triton.jit(do_not_specialize=["head_stride"])
def _write_cache(
    keys,
    key_stride,
    values,
    value_stride,
    angles,
    key_pool,
    value_pool,
    key_scales,
    value_scales,
    head_stride,
    positions,
    sequences,
    pages,
    page_offsets,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    position = tl.load(positions + row)
    page = tl.load(pages + tl.load(page_offsets + tl.load(sequences + row)) + position // PAGE)
    real = head < HEADS
    if HALF > 0:
        angles += row * 2 * HALF
    k = load_heads(keys + row * key_stride + head * SIZE, angles, real, SIZE, BLOCK, HALF)
    slot = (head.to(tl.int64) * head_stride + page) * PAGE + position % PAGE
    written = real & (as_block(page) >= 0)
    store_heads(key_pool, key_scales, slot, k, written, SIZE)
    if value_pool is not None:
        v = load_heads(values + row * value_stride + head * SIZE, angles, real, SIZE, BLOCK, 0)
        store_heads(value_pool, value_scales, slot, v, written, SIZE)


@kernel(ops.WriteCache, "triton")
def write_cache(
    op: ops.WriteCache, ctx: StepContext, keys: Tensor, values: Tensor, angles: Tensor | None = None
) -> None:
    pages = ctx.pools.caches[op.cache]
    heads, count, _, size = pages.keys.shape
    rows, table, block = ctx.rows, ctx.step.tables[pages.group], _block(pages, size)
    block_heads = min(padded(heads), max(512 // block, 1))
    _write_cache[len(keys), blocks(heads, block_heads)](
        *(keys, keys.stride(0), values, values.stride(0), angles, *_pools(op.cache, pages), count),
        *(rows.positions, rows.sequences, table.pages, table.offsets),
        *(heads, size, _frequencies(angles), block_heads, block),
    )


kernel(ops.StoreHidden, "triton")(lambda op, ctx, x: write_cache(op, ctx, *x.chunk(2, 1)))


@triton.jit(do_not_specialize=["head_stride", "count"])
def _copy_pages(block, head_stride, copies, count, ELEMENTS: tl.constexpr, BLOCK: tl.constexpr):
    """A thread takes the same elements of every page, so the copies keep their order."""
    head = block + tl.program_id(0).to(tl.int64) * head_stride * ELEMENTS
    element = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    for copy in range(count):
        source = tl.load(copies + 2 * copy).to(tl.int64) * ELEMENTS
        target = tl.load(copies + 2 * copy + 1).to(tl.int64) * ELEMENTS
        real = element < ELEMENTS
        tl.store(head + target + element, tl.load(head + source + element, real), real)


def copy_pages(block: Tensor, copies: Tensor) -> None:
    heads, count, tokens, size = block.shape
    _copy_pages[heads, blocks(tokens * size, 1024)](
        block, count, copies, len(copies) // 2, tokens * size, 1024
    )


@triton.jit(do_not_specialize=["head_stride", "splits", "reserved"])
def _attend(
    queries,
    query_stride,
    angles,
    slopes,
    bias,
    sinks,
    lengths,
    last_visible,
    key_pool,
    value_pool,
    key_scales,
    value_scales,
    head_stride,
    tiles,
    positions,
    sequences,
    pages,
    page_offsets,
    out,
    partials,
    log_sums,
    scale,
    splits,
    reserved,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE: tl.constexpr,
    HALF: tl.constexpr,
    WINDOW: tl.constexpr,
    REACH: tl.constexpr,
    UNBUCKETED: tl.constexpr,
    DECODE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    REST: tl.constexpr,
):
    lane = tl.arange(0, QUERIES)
    if DECODE:
        tile, kv_head = tl.program_id(0) // (HEADS // GROUP), tl.program_id(0) % (HEADS // GROUP)
        first_row = tl.load(tiles + tile)
        last_row = first_row
        member = tl.program_id(2) * QUERIES + lane
        row, head, real = first_row + 0 * lane, kv_head * GROUP + member, member < GROUP
    else:
        tile, kv_head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS // GROUP
        first_row = tl.load(tiles + 2 * tile)
        last_row = first_row + tl.load(tiles + 2 * tile + 1) - 1
        row = first_row + tl.program_id(2) * QUERIES + lane
        head, real = tl.program_id(0) % HEADS + 0 * lane, row <= last_row
        row = tl.minimum(row, last_row)
    position = tl.load(positions + row)[:, None]
    table = pages + tl.load(page_offsets + tl.load(sequences + first_row))
    length = tl.load(positions + last_row) + 1
    if lengths is not None:
        length = tl.load(lengths + tl.load(sequences + first_row))
    last_key = position
    if last_visible is not None:
        last_key = tl.load(last_visible + row)[:, None]
        length = tl.load(last_visible + last_row) + 1
    begin = 0
    if WINDOW is not None:
        begin = tl.maximum(tl.load(positions + first_row) + 1 - WINDOW, 0) // PAGE * PAGE
    end = length
    if UNBUCKETED and WINDOW is None:
        end = reserved
    split_keys = tl.cdiv(tl.cdiv(end - begin, splits), KEYS) * KEYS
    begin += tl.program_id(1) * split_keys
    end = tl.minimum(end, begin + split_keys)

    row = row.to(tl.int64)
    if HALF > 0:
        angles += row[:, None] * 2 * HALF
    heads = queries + (row * query_stride + head * SIZE)[:, None]
    q = load_heads(heads, angles, real[:, None], VALUE, BLOCK, HALF)
    q = q.to(key_pool.dtype.element_ty if key_scales is None else queries.dtype.element_ty)
    if SIZE > VALUE:
        rest = VALUE + tl.arange(0, REST)[None, :]
        q_rest = tl.load(heads + rest, real[:, None] & (rest < SIZE), 0).to(q.dtype)
    if slopes is not None:
        slope = tl.load(slopes + head, real, 0)[:, None] * LOG2_E
    column = tl.arange(0, BLOCK)[None, :]
    first_page = kv_head.to(tl.int64) * head_stride

    row_max = tl.full((QUERIES,), -1e30, tl.float32)
    row_sum = tl.zeros((QUERIES,), tl.float32)
    if sinks is not None:  # the first split counts it
        counted = real & (lane * 0 + tl.program_id(1) == 0)
        row_max = tl.where(counted, tl.load(sinks + head, real, 0) * LOG2_E, row_max)
        row_sum = tl.where(counted, 1.0, row_sum)
    acc = tl.zeros((QUERIES, BLOCK), tl.float32)
    # Pages are looked up an iteration early. Triton would share its stages between a lookup and
    # the loads that follow from it, and with two stages would pipeline neither.
    first_keys = begin + tl.arange(0, KEYS)[:, None]
    page = tl.load(table + first_keys // PAGE, first_keys < end, -1)
    for start in range(begin, end, KEYS):
        key = start + tl.arange(0, KEYS)[:, None]
        slot, in_cache = (first_page + page) * PAGE + key % PAGE, page >= 0
        page = tl.load(table + (key + KEYS) // PAGE, key + KEYS < end, -1)
        k = load_cached(key_pool, key_scales, slot, in_cache, SIZE, VALUE, BLOCK).to(q.dtype)
        v = k
        if value_pool is not None:
            v = load_cached(value_pool, value_scales, slot, in_cache, SIZE, VALUE, BLOCK)
            v = v.to(q.dtype)
        if UNBUCKETED:
            v = tl.where(key < length, v, 0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if SIZE > VALUE:
            k_rest = tl.load(key_pool + slot * SIZE + rest, in_cache & (rest < SIZE), 0)
            if key_scales is not None:
                place = slot * ((SIZE + SCALED - 1) // SCALED) + rest // SCALED
                factors = tl.load(key_scales + place, in_cache & (rest < SIZE), 0)
                k_rest = (k_rest.to(tl.float32) * factors).to(q.dtype)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
        scores *= scale * LOG2_E
        keys = start + tl.arange(0, KEYS)[None, :]
        relative = keys - position
        if slopes is not None:
            scores -= slope * tl.abs(relative)
        if bias is not None:
            distance = tl.minimum(tl.maximum(relative, -REACH), REACH) + REACH
            terms = bias + head[:, None] * (2 * REACH + 1) + distance
            scores += tl.load(terms, real[:, None], 0) * LOG2_E
        visible = keys <= last_key if lengths is None else relative < length - position
        if WINDOW is not None:
            visible &= relative > -WINDOW
        scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_sum, row_max = row_sum * rescale + tl.sum(weights, 1), new_max
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        if not DECODE:
            # Any use of acc makes Hopper wait for that matmul here. Left in flight, it reads the
            # weights from registers that ptxas before 13.3 may reuse for the next iteration.
            acc += 0.0

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # an empty split, which gets no weight
    stored = real[:, None] & (column < VALUE)
    if partials is None:
        tl.store(
            out + (row * HEADS + head)[:, None] * VALUE + column, acc / row_sum[:, None], stored
        )
    else:
        part = (tile * HEADS + head) * splits + tl.program_id(1)
        tl.store(partials + part[:, None] * VALUE + column, acc / row_sum[:, None], stored)
        tl.store(log_sums + part, row_max + tl.log2(row_sum), real)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partials,
    log_sums,
    rows,
    out,
    splits,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    query, split = tl.program_id(0), tl.arange(0, SPLITS)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    part = query * splits + split
    log_sum = tl.load(log_sums + part, split < splits, float("-inf"))
    real = (split < splits)[:, None] & (column < SIZE)[None, :]
    acc = tl.load(partials + part[:, None] * SIZE + column[None, :], real, 0)
    weights = tl.exp2(log_sum - tl.max(log_sum))
    acc = tl.sum(acc * weights[:, None], 0) / tl.sum(weights)
    row = tl.load(rows + query // HEADS).to(tl.int64)
    tl.store(out + (row * HEADS + query % HEADS) * SIZE + column, acc, column < SIZE)


def decode_shape(head_bytes: int) -> Shape:
    """The largest heads leave shared memory for fewer stages."""
    stages = 3 if head_bytes <= 512 else 2 if head_bytes <= 1024 else 1
    return Shape(16, max(min(16384 // head_bytes, 64), 16), 4, stages)


def prefill_shape(head_bytes: int, item_bytes: int, is_scaled: bool) -> Shape:
    """Larger tiles spill registers: float32 has no tensor cores, and scaled keys are unpacked."""
    _, keys, _, stages = decode_shape(head_bytes)
    queries, warps = max(min(32768 // head_bytes, TILE_ROWS), 16), 4 if head_bytes <= 256 else 8
    if item_bytes == 4 or (is_scaled and head_bytes >= 1024):
        queries, keys = max(queries // 2, 16), min(keys, 32)
    return Shape(queries, keys, warps, min(stages, 2))


def count_splits(programs: int, keys: int, processors: int) -> int:
    """Enough splits to occupy every multiprocessor, with at least 64 keys in each."""
    wanted = _PROGRAMS_PER_PROCESSOR * processors // programs
    return max(min(wanted, keys // 64, MAX_SPLITS), 1)


@kernel(ops.Attend, "triton")
def attend(
    op: ops.Attend, ctx: StepContext, queries: Tensor, angles: Tensor | None = None
) -> Tensor:
    step, rows, pages = ctx.step, ctx.rows, ctx.pools.caches[op.cache]
    bias, reach = reference.relative_bias(op, ctx), len(op.bias.buckets) // 2 if op.bias else 0
    slopes, sinks = reference.alibi_slopes(op, ctx), ctx.optional(op.sinks)
    limits = paged.visible_lengths(op, ctx), rows.visible if op.within_images else None
    tensors = slopes, bias, sinks, *limits, *_pools(op.cache, pages)
    (kv_heads, count, _, key_size), size = pages.keys.shape, op.cache.value_size
    heads, table = queries.shape[1] // key_size, step.tables[pages.group]
    block, is_scaled = _block(pages, size), pages.key_scales is not None
    item_bytes = (queries if is_scaled else pages.keys).itemsize
    out = queries.new_empty(len(queries), heads * size)
    sizes = heads, heads // kv_heads, key_size, size, _frequencies(angles), op.cache.window, reach
    rest = padded(key_size - size, 16)

    def launch(
        grid: tuple[int, int, int],
        tiles: Tensor,
        shape: Shape,
        partials: Tensor | None = None,
        log_sums: Tensor | None = None,
    ) -> None:
        _attend[grid](
            *(queries, queries.stride(0), angles, *tensors, count, tiles),
            *(rows.positions, rows.sequences, table.pages, table.offsets),
            *(out, partials, log_sums, op.scale, grid[1], step.context),
            *(*sizes, step.unbucketed, tiles is rows.singles, *shape[:2], block, rest),
            num_warps=shape.warps,
            num_stages=shape.stages,
        )

    if tiles := len(rows.tiles) // 2:
        shape = prefill_shape(block * item_bytes, item_bytes, is_scaled)
        launch((tiles * heads, 1, TILE_ROWS // shape.queries), rows.tiles, shape)
    if singles := len(rows.singles):
        keys = min(step.context, op.cache.window or step.context)
        shape = decode_shape(block * item_bytes)
        parts = blocks(heads // kv_heads, shape.queries)
        splits = count_splits(singles * kv_heads * parts, keys, ctx.processors)
        grid = singles * kv_heads, splits, parts
        if splits == 1:
            launch(grid, rows.singles, shape)
            return out
        partials = queries.new_empty(singles * heads * splits, size, dtype=torch.float32)
        log_sums = partials.new_empty(len(partials))
        launch(grid, rows.singles, shape, partials, log_sums)
        _merge[singles * heads, blocks(size, _MERGED_COLUMNS)](
            *(partials, log_sums, rows.singles, out, splits),
            *(heads, size, MAX_SPLITS, _MERGED_COLUMNS),
        )
    return out


def _pools(cache: KVCache, pages: Pages) -> tuple[Tensor | None, ...]:
    values, value_scales = (None, None) if cache.latent else (pages.values, pages.value_scales)
    return pages.keys, values, pages.key_scales, value_scales


def _block(pages: Pages, columns: int) -> int:
    return padded(columns, 16 if pages.key_scales is None else SCALED_COLUMNS)


def _frequencies(angles: Tensor | None) -> int:
    return 0 if angles is None else angles.shape[1] // 2
