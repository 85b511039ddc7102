"""Starts the next decode step before this one's tokens have reached the host.

That is possible while every running sequence adds one token under rules that do not depend on which
token it is. The back end feeds the tokens to itself. A sequence that then turns out to have ended
has one row computed for nothing, past its length and in a spare slot, so no result changes.
"""

from collections.abc import Callable
from dataclasses import dataclass

from unpad.backends.base import AsyncBackend, SampleOutput
from unpad.decoding.sampling import Sampling
from unpad.engine.scheduler import Chunk, Scheduler
from unpad.ragged import PAGE_TOKENS, RaggedBatch


@dataclass(frozen=True)
class PendingStep:
    """A step under way, of one row and one readout for each chunk."""

    chunks: list[Chunk]
    readings: Callable[[], list[SampleOutput]]


def is_steady(chunks: list[Chunk], scheduler: Scheduler) -> bool:
    """Whether the step is just the next token of everything that is running."""
    return len(chunks) == sum(len(request.branches) for request in scheduler.running) and all(
        isinstance(chunk.request.policy, Sampling)
        and chunk.branch.tokens
        and chunk.state.length + 1 == len(chunk.request.prompt) + len(chunk.branch.tokens)
        for chunk in chunks
    )


def start_next(
    chunks: list[Chunk], scheduler: Scheduler, backend: AsyncBackend
) -> PendingStep | None:
    """After the chunks of a steady step are committed, and before their readings are known."""
    readouts = []
    for chunk in chunks:
        assert isinstance(chunk.request.policy, Sampling)
        if (readout := chunk.request.policy.foresee(chunk.index)) is None:
            return None
        readouts.append(readout)

    store, states = scheduler.store, [chunk.state for chunk in chunks]
    new_pages = sum(state.length % PAGE_TOKENS == 0 for state in states)
    for pool in store.pools:
        wanted = len(states) if pool is store.slots else new_pages
        if pool.obtainable < wanted:
            return None
        while pool.free < wanted and scheduler.reuse.evict():
            pass
    for state in states:
        store.reserve(state, 1, keep_slot=True)
    batch = RaggedBatch.of([[0]] * len(states), [state.length for state in states])
    return PendingStep(chunks, backend.start(batch, store.map(states), readouts, fed=True))
