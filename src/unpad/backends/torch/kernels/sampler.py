"""Sampling in one launch, with one program for each row of logits. `sample_table.py` has the input.

Nothing is sorted. Top-k and top-p are thresholds on the score, found by bisection. A row is read
several times, but from the L2 cache. The stages are those of `sampler.py`, which is the reference.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from unpad.backends import base
from unpad.backends.torch import sample_table
from unpad.backends.torch.kernels.common import padded
from unpad.backends.torch.sample_table import Field

MAX_BLOCK = 8192

INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
NOT_FINITE, ALL_BANNED = tl.constexpr(base.NOT_FINITE), tl.constexpr(base.ALL_BANNED)
FIELDS = tl.constexpr(sample_table.FIELDS)
WANTED, LOGPROB, TARGET, TEMPERATURE, TOP_K, TOP_P, MIN_P, DRAW, PENALTY, LISTS, *_COUNTS = (
    tl.constexpr(field.value) for field in Field
)
ALLOWED, REPEATED, BIASED = _COUNTS


@triton.jit
def load_block(row, start, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    ids = start + tl.arange(0, BLOCK)
    return tl.load(row + ids, ids < VOCAB, -INF)


@triton.jit
def weigh(x, top, inverse, floor):
    """Unnormalised probabilities: 1 at the top score, and 0 below the floor."""
    return tl.where(x >= floor, tl.exp((x - top) * inverse), 0.0)


@triton.jit
def extremes(row, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The top score, its lowest id, and the bottom score. NaN counts as infinity."""
    best, worst = tl.full((BLOCK,), -INF, tl.float32), tl.full((BLOCK,), INF, tl.float32)
    lane = tl.arange(0, BLOCK)
    best_ids = lane
    for start in range(0, VOCAB, BLOCK):
        x = load_block(row, start, VOCAB, BLOCK)
        x = tl.where(x == x, x, INF)
        best_ids = tl.where(x > best, start + lane, best_ids)
        best = tl.maximum(best, x)
        worst = tl.minimum(worst, tl.where(start + lane < VOCAB, x, INF))
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, best_ids, VOCAB)), tl.min(worst)


@triton.jit
def mass(row, top, inverse, floor, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        sums += weigh(load_block(row, start, VOCAB, BLOCK), top, inverse, floor)
    return tl.sum(sums)


@triton.jit
def peaks_of(row, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The top score at each place in a block, and the highest of all other scores."""
    peaks, others = tl.full((BLOCK,), -INF, tl.float32), tl.full((BLOCK,), -INF, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        x = load_block(row, start, VOCAB, BLOCK)
        peaks, others = tl.maximum(peaks, x), tl.maximum(others, tl.minimum(peaks, x))
    return peaks, tl.max(others)


@triton.jit
def tally(x, top, inverse, middle, COUNT: tl.constexpr):
    """The count or mass at or above `middle`, the scores there, and those below it."""
    kept = x >= middle
    amounts = tl.where(kept, 1.0, 0.0) if COUNT else weigh(x, top, inverse, middle)
    return amounts, tl.where(kept, x, INF), tl.where(kept, -INF, x)


@triton.jit
def bisect(
    row, top, inverse, low, needed, COUNT: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):
    """The highest score that has the `needed` mass, or COUNT of ids, at or above it; else `low`.

    Each bound moves on to a score that the row has, so about ten rounds make the two meet. The
    first search is among the peaks, in registers. It is exact unless another score is above its
    result, and only then does a second search read the row in each round.
    """
    peaks, highest_other = peaks_of(row, VOCAB, BLOCK)
    for whole_row in tl.static_range(2):
        high = highest_other if whole_row else top
        while low < high:
            middle = 0.5 * low + 0.5 * high
            middle = tl.where(middle > low, middle, high)
            first = load_block(row, 0, VOCAB, BLOCK) if whole_row else peaks
            sums, above, below = tally(first, top, inverse, middle, COUNT)
            if whole_row:
                for start in range(BLOCK, VOCAB, BLOCK):
                    x = load_block(row, start, VOCAB, BLOCK)
                    amounts, kept, dropped = tally(x, top, inverse, middle, COUNT)
                    sums += amounts
                    above, below = tl.minimum(above, kept), tl.maximum(below, dropped)
            if tl.sum(sums) >= needed:
                low = tl.min(above)
            else:
                high = tl.max(below)
    return low


@triton.jit
def nucleus(row, top, inverse, floor, top_p, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    needed = top_p * mass(row, top, inverse, floor, VOCAB, BLOCK).to(tl.float64)
    return bisect(row, top, inverse, floor, needed, False, VOCAB, BLOCK)


@triton.jit
def draw(row, top, inverse, floor, fraction, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The inverse CDF in order of id: first the block, then the id. Both are the last that has
    some mass and starts at or before the fraction, so rounding never picks an impossible id."""
    remaining = fraction * mass(row, top, inverse, floor, VOCAB, BLOCK).to(tl.float64)
    first, within = tl.full((), 0, tl.int32), remaining
    for start in range(0, VOCAB, BLOCK):
        in_block = tl.sum(weigh(load_block(row, start, VOCAB, BLOCK), top, inverse, floor))
        reached = (in_block > 0) & (remaining >= 0)
        first, within = tl.where(reached, start, first), tl.where(reached, remaining, within)
        remaining -= in_block.to(tl.float64)
    weights = weigh(load_block(row, first, VOCAB, BLOCK), top, inverse, floor).to(tl.float64)
    passed = (weights > 0) & (tl.cumsum(weights) - weights <= within)
    return first + tl.max(tl.where(passed, tl.arange(0, BLOCK), 0))


@triton.jit
def load_ids(ids, start, count, BLOCK: tl.constexpr):
    at = start + tl.arange(0, BLOCK)
    return tl.load(ids + at, at < count, 0).to(tl.int32), at < count


@triton.jit
def process(logits, scores, fields, lists, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Applies the allowed ids, the repetition penalty and biases. No list has an id twice."""
    allowed = tl.load(fields + ALLOWED).to(tl.int32)
    repeated = tl.load(fields + REPEATED).to(tl.int32)
    biased = tl.load(fields + BIASED).to(tl.int32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        copied = tl.where(allowed < 0, load_block(logits, start, VOCAB, BLOCK), -INF)
        tl.store(scores + ids, copied, ids < VOCAB)
    tl.debug_barrier()
    for start in range(0, allowed, BLOCK):
        kept, real = load_ids(lists, start, allowed, BLOCK)
        tl.store(scores + kept, tl.load(logits + kept, real), real)
    tl.debug_barrier()
    lists += tl.maximum(allowed, 0)
    penalty = tl.load(fields + PENALTY).to(tl.float32)
    for start in range(0, repeated, BLOCK):
        seen, real = load_ids(lists, start, repeated, BLOCK)
        x = tl.load(scores + seen, real, 0)
        tl.store(scores + seen, tl.where(x < 0, x * penalty, x / penalty), real)
    tl.debug_barrier()
    lists += repeated
    for start in range(0, biased, BLOCK):
        moved, real = load_ids(lists, start, biased, BLOCK)
        bias = tl.load(lists + biased + start + tl.arange(0, BLOCK), real, 0).to(tl.float32)
        tl.store(scores + moved, tl.load(scores + moved, real, 0) + bias, real)
    tl.debug_barrier()


@triton.jit
def filter_and_draw(row, top, fields, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    temperature = tl.load(fields + TEMPERATURE).to(tl.float32)
    inverse, floor = 1 / temperature, tl.full((), LOWEST, tl.float32)
    top_k, top_p, min_p = tl.load(fields + TOP_K), tl.load(fields + TOP_P), tl.load(fields + MIN_P)
    if (top_k > 0) & (top_k < VOCAB):
        floor = bisect(row, top, inverse, floor, top_k, True, VOCAB, BLOCK)
    if top_p < 1:
        floor = nucleus(row, top, inverse, floor, top_p, VOCAB, BLOCK)
    if min_p > 0:
        floor = tl.maximum(floor, (top + temperature * tl.log(min_p)).to(tl.float32))
    return draw(row, top, inverse, floor, tl.load(fields + DRAW), VOCAB, BLOCK)


@triton.jit(do_not_specialize=["scratch"])
def _sample(logits, table, out, scratch, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """A row's processed scores go `scratch` rows after its logits."""
    index = tl.program_id(0)
    raw, fields = logits + index * VOCAB, table + index * FIELDS
    if tl.load(fields + WANTED) > 0:
        top, token, bottom = extremes(raw, VOCAB, BLOCK)
        target, logprob = tl.load(fields + TARGET).to(tl.int32), tl.full((), 0, tl.float32)
        if (top == INF) | (bottom == -INF):
            token = tl.full((), NOT_FINITE, tl.int32)
        elif target >= 0:
            token = target
        else:
            lists, best = tl.load(fields + LISTS).to(tl.int32), top
            scores = raw + tl.where(lists > 0, scratch, 0) * VOCAB
            if lists > 0:
                process(raw, scores, fields, table + lists, VOCAB, BLOCK)
                best, token, bottom = extremes(scores, VOCAB, BLOCK)
            if best == INF:
                token = tl.full((), NOT_FINITE, tl.int32)
            elif best == -INF:
                token = tl.full((), ALL_BANNED, tl.int32)
            elif tl.load(fields + TEMPERATURE).to(tl.float32) > 0:
                token = filter_and_draw(scores, best, fields, VOCAB, BLOCK)
        if (token >= 0) & (tl.load(fields + LOGPROB) > 0):
            logprob = tl.load(raw + token) - top - tl.log(mass(raw, top, 1.0, -INF, VOCAB, BLOCK))
        tl.store(out + 2 * index, token)
        tl.store(out + 2 * index + 1, logprob.to(tl.float64).to(tl.int64, bitcast=True))


def sample(logits: Tensor, table: Tensor, out: Tensor) -> None:
    """`logits` is [2, rows or more, vocabulary]; its second half is scratch. `out` is [rows, 2]:
    a token, and the bits of its log-probability as a float64."""
    _, most_rows, vocab_size = logits.shape
    block, warps = _shape(vocab_size)
    _sample[len(out),](logits, table, out, most_rows, vocab_size, block, num_warps=warps)


@triton.jit
def _top_p(scores, tops, temperatures, floors, top_ps, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0)
    top, top_p = tl.load(tops + index), tl.load(top_ps + index)
    if (top_p < 1) & (tl.abs(top) < INF):
        row, inverse = scores + index * VOCAB, 1 / tl.load(temperatures + index)
        floor = tl.maximum(tl.load(floors + index), LOWEST)
        tl.store(floors + index, nucleus(row, top, inverse, floor, top_p, VOCAB, BLOCK))


def top_p_threshold(
    scores: Tensor, top: Tensor, temperature: Tensor, floor: Tensor, top_p: Tensor
) -> Tensor:
    """As in `sampler.py`."""
    (block, warps), out = _shape(scores.shape[1]), floor.clone()
    _top_p[len(scores),](
        scores.contiguous(), top, temperature, out, top_p, scores.shape[1], block, num_warps=warps
    )
    return out


def _shape(vocab_size: int) -> tuple[int, int]:
    """The block, and the warps. No two threads share an element, which `process` relies on."""
    block = min(padded(vocab_size, 32), MAX_BLOCK)
    return block, max(block // 512, 1)
