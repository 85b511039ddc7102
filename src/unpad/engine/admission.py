"""Whether the KV cache has room to start a request."""

from collections.abc import Sequence

from unpad.engine.request import RequestState
from unpad.ragged import NOWHERE
from unpad.state import SequenceState, StateStore
from unpad.state.budget import CacheSizer

_SMALL_TOKENS = 512
_SMALL_WIDTH = 4


def is_small(request: RequestState) -> bool:
    length = request.length(request.seqs[0])
    return length <= _SMALL_TOKENS and request.spec.width <= _SMALL_WIDTH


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
