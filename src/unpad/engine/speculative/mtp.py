"""Proposes draft tokens with the model's own multi-token-prediction (MTP) head.

The proposer has no state. Every step of the model stores what the head needs in the sequence's own
pages (see graph/mtp.py), so forks and prefix hits need no extra work.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from unpad.backends.base import Backend, SampleOutput, SampleParams
from unpad.engine.speculative.proposer import Proposal
from unpad.engine.step import Chunk, launch_step
from unpad.state import StateStore


@dataclass
class MtpProposer:
    backend: Backend
    store: StateStore
    cost: float

    def backlog(self, proposal: Proposal) -> int:
        return 0

    def propose(
        self, proposals: Sequence[Proposal], params: Sequence[SampleParams]
    ) -> list[SampleOutput]:
        chunks = [
            Chunk(
                it.chunk.state,
                it.chunk.start + len(it.tokens),
                it.tokens[-1:] or it.chunk.tokens,
                [own],
            )
            for it, own in zip(proposals, params, strict=True)
        ]
        outputs = launch_step(self.backend, self.store, chunks, "mtp")()
        assert outputs is not None, "only the main graph is interrupted"
        return [sample for [sample] in outputs]

    def release_finished(self) -> None:
        pass

    def close(self) -> None:
        pass
