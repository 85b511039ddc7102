"""Guesses with the model's own multi-token-prediction head.

It holds nothing. Every step of the model leaves what the head needs in the sequence's own pages
(see graph/mtp.py), so it can guess at any time, whatever has been forked, cached or skipped.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from unpad.backends.base import SampleOutput, SampleParams
from unpad.engine.speculative.proposer import Proposal
from unpad.ragged import RaggedBatch, StateMap
from unpad.state import StateStore


@runtime_checkable
class RunsMtp(Protocol):
    def run_mtp(
        self, batch: RaggedBatch, state: StateMap, readouts: Sequence[SampleParams]
    ) -> list[SampleOutput]:
        """A step of the head alone, of one row for each sequence. It cannot be interrupted.

        It makes the page copies, writes pages at the rows' positions, and leaves slots alone.
        """


@dataclass
class MtpHead:
    backend: RunsMtp
    store: StateStore
    cost: float

    def backlog(self, proposal: Proposal) -> int:
        return 0

    def guess(
        self, proposals: Sequence[Proposal], readouts: Sequence[SampleParams]
    ) -> list[SampleOutput]:
        batch = RaggedBatch.of(
            [it.guessed[-1:] or [it.last] for it in proposals],
            [it.chunk.state.length + len(it.guessed) for it in proposals],
        )
        state = self.store.map([it.chunk.state for it in proposals])
        return self.backend.run_mtp(batch, state, readouts)

    def sweep(self) -> None:
        pass

    def close(self) -> None:
        pass
