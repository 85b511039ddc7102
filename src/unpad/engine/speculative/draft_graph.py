"""Proposes draft tokens with another graph of the model: its MTP head, or its 4-bit copy.

The proposer has no state. The graph works in the sequence's own pages, and the step that verifies
the draft overwrites all that it wrote. So forks and prefix hits need no extra work.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from unpad.backends.base import Backend, SampleOutput, SampleParams
from unpad.engine.speculative.proposer import Proposal
from unpad.engine.step import Chunk, launch_step
from unpad.state import KVCacheManager


@dataclass
class DraftGraphProposer:
    backend: Backend
    cache: KVCacheManager
    graph: str
    cost: float
    recurrent: bool  # the graph writes recurrent state

    def backlog(self, proposal: Proposal) -> int:
        return 0

    def propose(
        self, proposals: Sequence[Proposal], params: Sequence[SampleParams]
    ) -> list[SampleOutput | None]:
        chunks = list(map(self._chunk, proposals, params))
        ready = [chunk for chunk in chunks if chunk]
        outputs = launch_step(self.backend, self.cache.store, ready, self.graph)() if ready else []
        assert outputs is not None, "only the main graph is interrupted"
        samples = iter(outputs)
        return [next(samples)[0] if chunk else None for chunk in chunks]

    def _chunk(self, proposal: Proposal, params: SampleParams) -> Chunk | None:
        chunk, drafted, state = proposal.chunk, proposal.tokens, proposal.chunk.state
        if self.recurrent:
            # Drafts advance a spare slot, since verification starts from the current state.
            if not self.cache.allocate(state, len(drafted) + 2, keep_slot=True):
                return None
            state = replace(state, slot=state.next_slot) if drafted else state
        tokens = drafted[-1:] or chunk.tokens
        return Chunk(
            state,
            chunk.start + len(drafted),
            tokens,
            [params],
            images=chunk.images,
            adapter=chunk.adapter,
        )

    def release_finished(self) -> None:
        pass

    def close(self) -> None:
        pass
