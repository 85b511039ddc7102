"""Divides the memory budget between weights, compute buffers, KV cache pages and slots."""

import logging
from bisect import bisect_right
from dataclasses import dataclass, replace

from unpad.backends.base import Footprint
from unpad.errors import MemoryBudgetError
from unpad.ragged import PAGE_TOKENS, pages_for
from unpad.sizes import show_bytes

logger = logging.getLogger("unpad")

# Defaults, for when memory= is not given.
_FREE_SHARE = 0.9  # of free memory
_POOL_SHARE = 0.6  # of what the weights leave of a CPU's memory, for pages and slots
# A GPU's cache is taken at load, so beyond one context it holds only a likely load: this many
# typical sequences. Once a step reads several times more cache than weights, more would add little.
_LIKELY_SEQUENCES = 64
_CACHE_PER_WEIGHT_BYTE = 5
_LEAST_GPU_CACHE_LIMIT = 1 << 30
_IDLE_CACHE_BYTES = 1 << 30  # for the prefix cache
# Memory beyond one full context is split between the pools as sequences of this length use it.
_TYPICAL_TOKENS = 2048
_TYPICAL_SLOTS = 3  # one in use and two snapshots
_MAX_SEQUENCES = 4096
_MAX_CPU_SOURCES = 16  # of the longest length; more would fill no decode step better


@dataclass(frozen=True)
class Plan:
    """Memory in bytes. On a CPU, the cache is reserved at load and touched only as it fills.

    With GPUs the figures are for each GPU, and `runtime` covers CUDA and its graphs.
    """

    weights: int
    cache: int
    compute: int
    runtime: int  # an allowance for the interpreter and the tokenizer
    total: int
    context: int  # the longest sequence, in tokens
    vision: int = 0  # the vision tower and its buffers, which are not taken before a picture comes


@dataclass(frozen=True)
class Budget:
    plan: Plan
    units: tuple[int, ...]  # pages for each cache group, then slots if there are any
    prefix_cache_bytes: int
    longest_context: int  # that would fit in memory, up to the model's own
    replay_rows: int = 0  # of the replay buffer, which counts in the plan's cache
    source_pages: int = 0  # for an encoder's keys and values; they count there too


@dataclass(frozen=True)
class CacheSizer:
    """The most pages and slots that a request can need, in the order of Budget.units."""

    footprint: Footprint
    step_tokens: int

    @property
    def unit_bytes(self) -> tuple[int, ...]:
        slot = self.footprint.slot_bytes
        return (*self.footprint.page_bytes, slot) if slot else self.footprint.page_bytes

    @property
    def source_bytes(self) -> int:
        """The keys and values of an encoder-decoder's longest source."""
        encoder = self.footprint.encoder
        return pages_for(encoder.longest) * encoder.source_page_bytes if encoder else 0

    def of(self, prompt: int, new: int = 0, width: int = 1) -> tuple[int, ...]:
        """For a prompt that forks into `width` sequences, which each compute `new` tokens."""
        units = []
        for window in self.footprint.windows:
            shared = prompt // PAGE_TOKENS
            own = pages_for(prompt + new) - shared
            pages = shared + width * own
            if window:
                pages = min(pages, width * (pages_for(window + self.step_tokens) + 1))
            units.append(pages)
        if self.footprint.slot_bytes:
            units.append(1 if width == 1 else 2 * width)
        return tuple(units)

    def bytes(self, units: tuple[int, ...]) -> int:
        return sum(count * size for count, size in zip(units, self.unit_bytes, strict=True))


def memory_limit(footprint: Footprint, memory: int | None) -> int:
    return int(footprint.available * _FREE_SHARE) if memory is None else memory


def divide_budget(
    sizer: CacheSizer,
    runtime: int,
    memory: int | None,
    context: int | None,
    model_context: int,
    replay_rows: int = 0,
) -> Budget:
    footprint = sizer.footprint
    fixed = footprint.weights + footprint.compute + runtime
    limit = memory_limit(footprint, memory)
    room = limit - fixed

    def cost(tokens: int) -> int:
        return sizer.bytes(sizer.of(tokens)) + sizer.source_bytes

    def fitting(most: int) -> int:
        return bisect_right(range(1, most + 1), room, key=cost)

    longest = fitting(context or model_context)
    if longest < (context or min(model_context, PAGE_TOKENS)):
        wanted = context or min(model_context, PAGE_TOKENS)
        source = "free memory allows" if memory is None else "memory= allows"
        way_out = f"context={longest} would fit" if longest else "quant= shrinks the weights"
        if footprint.on_device and not longest:
            way_out += ', tensor_parallel= splits them between GPUs, and device="cpu" needs none'
        raise MemoryBudgetError(
            f"a context of {wanted:,} tokens needs {show_bytes(fixed + cost(wanted))} (weights "
            f"{show_bytes(footprint.weights)}, cache {show_bytes(cost(wanted))}, compute "
            f"{show_bytes(footprint.compute)}, runtime {show_bytes(runtime)}), but {source} "
            f"{show_bytes(limit)}; {way_out}"
        )
    if context is None and longest < model_context:
        logger.warning(
            f"The context is lowered from {model_context:,} to {longest:,} tokens "
            f"to fit {show_bytes(limit)} of memory."
        )

    typical = list(sizer.of(min(longest, _TYPICAL_TOKENS)))
    if footprint.slot_bytes:
        typical[-1] = _TYPICAL_SLOTS
    typical_bytes = sizer.bytes(tuple(typical))
    spare = room - cost(longest)
    if not memory and footprint.on_device:
        spare = min(spare, _likely_load(sizer, typical_bytes))
    elif not memory:
        spare = max(int(room * _POOL_SHARE) - cost(longest), 0)
    # Drafting is optional, so the replay buffer takes at most a quarter of the spare memory.
    row_bytes = footprint.replay_row_bytes
    replay_rows = min(replay_rows, spare // (4 * row_bytes)) if row_bytes else 0
    spare -= replay_rows * row_bytes
    sources = source_pages = 0
    if footprint.encoder and sizer.source_bytes:
        sources = 1 + spare // (2 * sizer.source_bytes)
        sources = min(sources, _MAX_SEQUENCES if footprint.on_device else _MAX_CPU_SOURCES)
        spare -= (sources - 1) * sizer.source_bytes
        source_pages = sources * pages_for(footprint.encoder.longest)
    units = tuple(
        min(first + spare * share // typical_bytes, _MAX_SEQUENCES * max(first, share))
        for first, share in zip(sizer.of(longest), typical, strict=True)
    )
    cache = sizer.bytes(units) + replay_rows * row_bytes + sources * sizer.source_bytes
    plan = Plan(footprint.weights, cache, footprint.compute, runtime, fixed + cache, longest)
    kept = cache if memory or footprint.on_device else max(_IDLE_CACHE_BYTES, cost(longest))
    return Budget(
        plan, units, kept, max(longest, fitting(model_context)), replay_rows, source_pages
    )


def _likely_load(sizer: CacheSizer, typical_bytes: int) -> int:
    most = max(_CACHE_PER_WEIGHT_BYTE * sizer.footprint.weights, _LEAST_GPU_CACHE_LIMIT)
    # Sources get half of the spare memory.
    each = 2 * max(typical_bytes, sizer.source_bytes) if sizer.source_bytes else typical_bytes
    return min(_LIKELY_SEQUENCES * each, most)


def reserve_for_vision(budget: Budget, sizer: CacheSizer, size: int, memory: int | None) -> Budget:
    """Finds `size` bytes, if need be in the cache, but never in what one full context takes."""
    plan, footprint = budget.plan, sizer.footprint
    least = sizer.of(plan.context)
    spare = tuple(count - needed for count, needed in zip(budget.units, least, strict=True))
    excess, spare_bytes = plan.total + size - memory_limit(footprint, memory), sizer.bytes(spare)
    units = budget.units
    if 0 < excess <= spare_bytes:
        kept = (count * (spare_bytes - excess) // spare_bytes for count in spare)
        units = tuple(needed + count for needed, count in zip(least, kept, strict=True))
    elif excess > 0:
        # With no budget to keep, a CPU's cache is only address space until it fills.
        is_fixed = memory or footprint.on_device
        if is_fixed or plan.total - plan.cache + size > footprint.available:
            raise _no_room_for_vision(budget, sizer, size, excess - spare_bytes, memory)
    cache = plan.cache - sizer.bytes(budget.units) + sizer.bytes(units)
    plan = replace(plan, cache=cache, total=plan.total - plan.cache + cache + size, vision=size)
    return replace(budget, plan=plan, units=units)


def _no_room_for_vision(
    budget: Budget, sizer: CacheSizer, size: int, missing: int, memory: int | None
) -> MemoryBudgetError:
    context, limit = budget.plan.context, memory_limit(sizer.footprint, memory)
    # The replay buffer takes up to a quarter of what a shorter context frees.
    freed = missing * 4 // 3 + 1 if sizer.footprint.replay_row_bytes else missing
    room = sizer.bytes(sizer.of(context)) - freed
    shorter = bisect_right(range(1, context), room, key=lambda it: sizer.bytes(sizer.of(it)))
    return MemoryBudgetError(
        f"pictures need {show_bytes(size)} for the vision tower, which does not fit beside a "
        f"context of {context:,} tokens in the {show_bytes(limit)} that "
        f"{'free memory' if memory is None else 'memory='} allows; load the model with "
        + (f"context={shorter}, or " if shorter else "")
        + f"context={context} and memory={-(-(limit + freed) // (1 << 20))}MiB"
    )
