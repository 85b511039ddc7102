"""Runs chunks of sequences as one ragged batch. The model, a draft model and MTP all step here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from unpad.backends.base import Backend, SampleOutput, SampleParams
from unpad.ragged import RaggedBatch
from unpad.state import SequenceState, StateStore

# Waits for a step, and returns each chunk's samples; None if the step was interrupted.
Wait = Callable[[], list[list[SampleOutput]] | None]


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence, for which the KV cache is allocated."""

    state: SequenceState
    start: int  # the position of the first token
    tokens: list[int]
    params: Sequence[SampleParams]  # for the last rows; the others get no logits

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def draft_tokens(self) -> int:
        """How many of the last tokens may be rejected."""
        return 0


def launch_step(
    backend: Backend,
    store: StateStore,
    chunks: Sequence[Chunk],
    graph: str = "main",
    *,
    overlapped: bool = False,
) -> Wait:
    output_rows: list[int] = []
    replay_rows: list[int] = []
    params: list[SampleParams] = []
    stop = 0
    for chunk in chunks:
        stop += len(chunk.tokens)
        output_rows += range(stop - len(chunk.params), stop)
        params += chunk.params
        # The last row is never replayed: if it is accepted, the step's own state is right.
        replay_rows += range(stop - 1 - chunk.draft_tokens, stop - 1)
    batch = RaggedBatch.of([it.tokens for it in chunks], [it.start for it in chunks], output_rows)
    state = store.map([it.state for it in chunks], replay_rows)
    wait = backend.launch(graph, batch, state, params, overlapped=overlapped)

    def samples_by_chunk() -> list[list[SampleOutput]] | None:
        samples = iter((output := wait()).samples)
        return None if output.interrupted else [[*islice(samples, len(it.params))] for it in chunks]

    return samples_by_chunk
