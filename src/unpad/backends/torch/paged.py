"""The ops that use the paged KV cache, in plain torch. kernels/attention.py has them in Triton."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from unpad.backends.torch import sampler
from unpad.backends.torch.context import StepContext
from unpad.backends.torch.pools import SCALED_COLUMNS
from unpad.graph import ops
from unpad.nn import packed_reference, reference
from unpad.nn.context import Matrix
from unpad.nn.registry import Kind, kernel
from unpad.ragged import NOWHERE, PAGE_TOKENS, first_page_seen, pages_for

# Keys and values are gathered in blocks. A copy of the whole context would be newly mapped memory
# at each step, and its page faults would cost more than the attention.
_BLOCK_FLOATS = 1 << 17


class ReferenceKernels:
    """The kernels for a CPU. kernels.TritonKernels is the GPU's counterpart."""

    kinds: tuple[Kind, ...] = ("torch",)
    processors = 0
    sample: Callable[[Tensor, Tensor, Tensor], None] | None = None  # else sampler.Sampler does all
    top_p_threshold = staticmethod(sampler.top_p_threshold)

    def attention_splits(self, programs: int, keys: int) -> int:
        """Contexts that give the same number can share a CUDA graph. Here none can."""
        return keys

    def copy_pages(self, block: Tensor, copies: Tensor) -> None:
        for source, target in copies.view(-1, 2).tolist():
            block[:, target] = block[:, source]

    def multiply(self, matrix: Matrix, x: Tensor, dtype: torch.dtype) -> Tensor:
        return matrix.matmul(x).to(dtype)


@kernel(ops.WriteCache, "torch")
def write_cache(
    op: ops.WriteCache, ctx: StepContext, keys: Tensor, values: Tensor, angles: Tensor | None = None
) -> None:
    pages, size = ctx.pools.caches[op.cache], op.cache.head_size
    page = _pages_at(ctx, pages.group, ctx.positions)
    real = page != NOWHERE
    keys = reference.rotate(keys.float(), angles, size)
    stored = (pages.keys, pages.key_scales, keys), (pages.values, pages.value_scales, values)
    page, token = page[real], ctx.positions[real] % PAGE_TOKENS
    for pool, scales, x in stored[: 1 if op.cache.latent else 2]:
        by_head = x[real].unflatten(1, (-1, size)).transpose(0, 1)
        if scales is not None:
            by_head, scales[:, page, token] = _quantise(by_head.float())
        pool[:, page, token] = by_head.to(pool.dtype)


kernel(ops.StoreHidden, "torch")(lambda op, ctx, x: write_cache(op, ctx, *x.chunk(2, 1)))


@kernel(ops.LoadHidden, "torch")
def load_hidden(op: ops.LoadHidden, ctx: StepContext) -> Tensor:
    """No shape depends on a value, so a CUDA graph can capture it. Padding is at position 0."""
    pages, before = ctx.pools.caches[op.cache], (ctx.positions - 1).clamp_(min=0)
    page = _pages_at(ctx, pages.group, before).clamp_(min=0)
    halves = [pool[:, page, before % PAGE_TOKENS] for pool in (pages.keys, pages.values)]
    found = torch.cat(halves).transpose(0, 1).flatten(1)
    return found.masked_fill((ctx.positions == 0)[:, None], 0)


@kernel(ops.Attend, "torch")
def attend(op: ops.Attend, ctx: StepContext, q: Tensor, angles: Tensor | None = None) -> Tensor:
    step, rows, pages = ctx.step, ctx.rows, ctx.pools.caches[op.cache]
    heads, size, window = op.cache.heads, op.cache.head_size, op.cache.window
    table, sinks = step.tables[pages.group], ctx.optional(op.sinks)
    result = q.new_zeros(len(q), q.shape[1] // size * op.cache.value_size)
    q = reference.rotate(q.float(), angles, size).unflatten(1, (heads, -1, size))
    slopes, full = reference.alibi_slopes(op, ctx), op.kind != "causal"
    lengths, bias = visible_lengths(op, ctx), reference.relative_bias(op, ctx)
    visible = rows.visible if op.within_images else None
    for row, count in [(row, 1) for row in rows.singles.tolist()] + rows.tiles.view(-1, 2).tolist():
        tile = slice(row, row + count)
        positions, sequence = rows.positions[tile], rows.sequences[row]
        first, start = first_page_seen(int(positions[0]), window), int(table.offsets[sequence])
        if table.pages[start + first] == NOWHERE:  # padding
            continue
        last = positions if visible is None else visible[tile]
        length = int(last[-1]) + 1 if lengths is None else int(lengths[sequence])
        held = table.pages[start + first : start + pages_for(length)]
        if step.unbucketed and not window:
            held = table.pages[start : start + pages_for(step.context)]
        elif step.static:  # read the whole bucket, as a captured graph of library calls would
            wanted = pages_for(min(step.context, window or step.context))
            held = torch.cat([held, held[:1].expand(max(wanted - len(held), 0))])
        keys = torch.arange(len(held) * PAGE_TOKENS, device=q.device) + first * PAGE_TOKENS
        distance, written = positions[:, None] - keys, length - first * PAGE_TOKENS
        masked = keys >= length if full else packed_reference.causal_mask(distance, window)
        if visible is not None:
            masked &= (distance >= 0) | (keys > last[:, None])
        k = _gather(pages.keys, pages.key_scales, held, written)
        v = _gather(pages.values, pages.value_scales, held, written)
        v = (block[..., : op.cache.value_size] for block in v)
        terms = distance, masked, op.scale, slopes
        y, scores = packed_reference.attend(q[tile], k, v, *terms, bias=bias)
        if sinks is not None:
            y = packed_reference.add_sinks(y, scores.logsumexp(2).T, sinks)
        result[tile] = y
    return result


def visible_lengths(op: ops.Attend, ctx: StepContext) -> Tensor | None:
    """How many keys each sequence's queries see. None for causal attention."""
    if op.kind == "cross":
        return ctx.step.tables[ctx.pools.caches[op.cache].group].lengths
    return ctx.step.offsets.diff() if op.kind == "full" else None


def _pages_at(ctx: StepContext, group: int, positions: Tensor) -> Tensor:
    table = ctx.step.tables[group]
    return table.pages[table.offsets[ctx.rows.sequences] + positions // PAGE_TOKENS]


def _quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers from -127 to 127, and their scales."""
    size = x.shape[-1]
    x = torch.nn.functional.pad(x, (0, -size % SCALED_COLUMNS)).unflatten(-1, (-1, SCALED_COLUMNS))
    scales = x.abs().amax(-1, keepdim=True) / 127
    return (x / scales.clamp(min=1e-30) + 0.5).floor().flatten(-2)[..., :size], scales[..., 0]


def _gather(pool: Tensor, scales: Tensor | None, pages: Tensor, written: int) -> Iterator[Tensor]:
    """Blocks of [heads, tokens, size], with zeros after the first `written` tokens."""
    for part in pages.split(max(_BLOCK_FLOATS // (len(pool) * PAGE_TOKENS * pool.shape[3]), 1)):
        block = pool.index_select(1, part).flatten(1, 2).float()
        if scales is not None:
            factors = scales.index_select(1, part).flatten(1, 2)
            block *= factors.repeat_interleave(SCALED_COLUMNS, 2)[..., : block.shape[2]]
        if written < block.shape[1]:
            block[:, max(written, 0) :] = 0  # unwritten memory may hold NaN
        written -= block.shape[1]
        yield block
