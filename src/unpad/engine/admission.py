"""Which request starts next, whether the KV cache has room for it, and who makes room."""

from collections.abc import Mapping, Sequence

from unpad.engine.fair_share import Queues
from unpad.engine.request import Caller, RequestState
from unpad.ragged import NOWHERE
from unpad.state import KVCacheManager, SequenceState, StateStore
from unpad.state.budget import CacheSizer

_SMALL_TOKENS = 512
_SMALL_WIDTH = 4


def is_small(request: RequestState) -> bool:
    length = request.length(request.seqs[0])
    return length <= _SMALL_TOKENS and request.spec.width <= _SMALL_WIDTH


def prioritise(running: list[RequestState]) -> None:
    """Sorts them: each caller's oldest request, oldest first; then each one's second; and so on."""
    running.sort(key=lambda it: it.admitted_at)
    ranks: dict[Caller, int] = {}
    for request in running:
        request.rank = ranks[request.caller] = ranks.get(request.caller, -1) + 1
    running.sort(key=lambda it: it.rank)


def underserved(callers: Mapping[Caller, Queues], enough: int) -> list[Queues]:
    """Callers with requests waiting, and too little running to use `enough` tokens of a step.
    Those with the fewest running come first, and then those that have waited longest."""
    found = [
        caller
        for caller, (running, waiting) in callers.items()
        if waiting
        and not any(it.prefilling for it in running)
        and sum(len(it.seqs) for it in running) < enough
    ]
    found.sort(key=lambda it: (len(callers[it].running), it.queued_at))
    return [callers[it] for it in found]


def victim_for(
    request: RequestState, running: Sequence[RequestState], cache: KVCacheManager
) -> RequestState | None:
    """A running request to preempt, so that this one can start."""
    last = max(reversed(running), key=lambda it: it.rank)
    if last.rank > request.rank:  # its caller will still have as many running
        return last
    return last if len(running) == 1 and lends(last, [request], cache) else None


def lends(large: RequestState, others: Sequence[RequestState], cache: KVCacheManager) -> bool:
    """Whether a request that fills the cache by itself gives way to other callers' small ones.

    It loses only the pages that they take. It must get further each time, or they could stop it
    for ever.
    """
    keeps_the_rest = cache.store.rewinds and (cache.caches_prefixes or len(large.seqs) > 1)
    if not keeps_the_rest or is_small(large) or large.progress <= large.lent_at:
        return False
    return all(is_small(it) and it.caller is not large.caller for it in others)


def has_room(
    store: StateStore,
    sizer: CacheSizer,
    request: RequestState,
    state: SequenceState,
    others: Sequence[RequestState],
) -> bool:
    """Whether all its tokens so far fit, beside the rest of the others' prompts and a page to
    spare for each of their sequences. `state` is what the prefix cache has of it."""
    generated, widths = len(request.seqs[0].tokens), [it.spec.width for it in others]
    wanted = list(sizer.of(request.prompt_length, generated + 1, request.spec.width))
    for group, table in enumerate(state.tables):
        wanted[group] += sum(widths)
        wanted[group] -= 0 if store.windows[group] else max(len(table) - 1, 0)
    if store.slots:
        wanted[-1] += sum(2 * width for width in widths if width > 1)
    for other in others:
        if other.prefilling and (held := other.seqs[0].state):
            whole = sizer.of(other.prompt_length)
            for group, table in enumerate(held.tables):
                wanted[group] += max(whole[group] - len(table), 0)
            if store.slots and held.slot == held.next_slot == NOWHERE:
                wanted[-1] += 1
    return all(pool.obtainable >= count for pool, count in zip(store.pools, wanted, strict=True))
