"""Keeps the drafted rows that the model agrees with, and takes the others out of the state.

Row i of a drafted chunk is read just as it would be in a step of its own, with that position's
draw. If that gives the token of row i + 1, then that row is what the next step would have run.
"""

from collections.abc import Sequence

from unpad.backends.base import NOT_FINITE, Backend, SampleOutput
from unpad.engine.request import Request
from unpad.engine.scheduler import Chunk
from unpad.ragged import Indices, Replay, indices
from unpad.state import StateStore


def replay_rows(chunks: Sequence[Chunk]) -> Indices:
    """The rows that may have to be replayed: all of a drafted chunk's but its last."""
    rows: list[int] = []
    start = 0
    for chunk in chunks:
        if chunk.foresight:
            rows += range(start, start + chunk.rows - 1)
        start += chunk.rows
    return indices(rows)


def verify(
    drafted: Sequence[tuple[Chunk, list[SampleOutput]]], store: StateStore, backend: Backend
) -> tuple[int, dict[Request, Exception]]:
    """Leaves each chunk as after a step of one row. Returns the tokens accepted, and failures."""
    kept_rows, replays, failures, first = [], [], {}, 0
    for chunk, readings in drafted:
        try:
            kept = _accept(chunk, readings)
        except Exception as error:
            kept, failures[chunk.request] = 0, error
        if store.slots and 0 < kept < chunk.rows:
            replays.append(Replay(first, kept, chunk.state.slot, chunk.state.next_slot))
        kept_rows.append(kept)
        first += chunk.rows - 1
    if replays:
        backend.replay(replays)
    for (chunk, _), kept in zip(drafted, kept_rows, strict=True):
        if kept:
            store.commit(chunk.state, kept)
        else:
            store.abandon(chunk.state)
        store.trim(chunk.state, chunk.state.length)
    return sum(kept - 1 for kept in kept_rows if kept), failures


def _accept(chunk: Chunk, readings: list[SampleOutput]) -> int:
    """Returns how many rows stay."""
    foresight, branch = chunk.foresight, chunk.branch
    assert foresight
    if any(reading.token == NOT_FINITE for reading in readings):
        # Attention can carry NaN back from a row that is only a guess. Plain steps will tell.
        chunk.request.drafts = False
        return 0
    agreed = 0
    while agreed < chunk.rows - 1 and foresight.confirm(agreed, readings[agreed]):
        branch.tokens.append(readings[agreed].token)
        agreed += 1
    branch.reading = readings[agreed]
    return agreed + 1
