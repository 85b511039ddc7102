"""Accepts the draft tokens that the model agrees with, and rolls back the rest.

Each row of a draft is sampled exactly as it would be in a step of its own, with that position's
random draw. A draft token is accepted if it equals the sample of the row before it, so the output
is the same as without drafts.
"""

from unpad.backends.base import NOT_FINITE, Backend, SampleOutput
from unpad.engine.request import RequestState
from unpad.engine.scheduler import ScheduledChunk
from unpad.ragged import NOWHERE, Replay

Results = list[tuple[ScheduledChunk, list[SampleOutput]]]


def verify(results: Results, backend: Backend) -> tuple[Results, dict[RequestState, Exception]]:
    """Cuts each draft's samples after the last valid row. Also returns the requests that failed."""
    verified, replays, errors, first_replay_row = [], [], {}, 0
    for chunk, samples in results:
        if chunk.draft:
            try:
                samples = samples[: _valid_rows(chunk, samples)]
            except Exception as error:
                samples, errors[chunk.request] = [], error
            state = chunk.state
            if state.next_slot != NOWHERE and 0 < len(samples) < len(chunk.tokens):
                replays.append(Replay(first_replay_row, len(samples), state.slot, state.next_slot))
            first_replay_row += chunk.draft_tokens
        verified.append((chunk, samples))
    if replays:
        backend.replay(replays)
    return verified, errors


def _valid_rows(chunk: ScheduledChunk, samples: list[SampleOutput]) -> int:
    assert chunk.draft
    if any(sample.token == NOT_FINITE for sample in samples):
        # Attention can spread NaN from a wrong draft token to earlier rows. With no valid rows,
        # the scheduler repeats the step without drafts.
        return 0
    accepted = 0
    while accepted < chunk.draft_tokens and chunk.draft.accept(accepted, samples[accepted]):
        accepted += 1
    return accepted + 1
