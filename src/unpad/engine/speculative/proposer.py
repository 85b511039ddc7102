"""One sequence's draft for one step, and the interface of a network that proposes draft tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from unpad.backends.base import SampleOutput, SampleParams
from unpad.decoding.sampling import DraftOutput, Sampling
from unpad.engine.scheduler import ScheduledChunk
from unpad.engine.speculative.acceptance import AcceptanceRate


@dataclass(eq=False)
class Proposal:
    chunk: ScheduledChunk  # one row: the sequence's newest token
    policy: Sampling
    acceptance: AcceptanceRate
    from_proposer: bool = False  # rather than from an n-gram match
    tokens: list[int] = field(default_factory=list)
    buckets: list[int] = field(default_factory=list)  # each token's, in `acceptance`
    chances: list[float] = field(default_factory=list)  # that a token and all before it are right

    @property
    def generated(self) -> int:
        """The output's length before this step."""
        return self.chunk.stop - self.chunk.request.prompt_length

    @cached_property
    def output(self) -> DraftOutput:
        return self.policy.start_draft(self.chunk.index, self.chunk.params[0])

    def chance_with(self, bucket: int) -> float:
        return self.acceptance.rates[bucket] * (self.chances[-1] if self.chances else 1)

    def add(self, token: int, bucket: int) -> None:
        self.chances.append(self.chance_with(bucket))
        self.tokens.append(token)
        self.buckets.append(bucket)


class Proposer(Protocol):
    """A draft model, or a draft graph of the model. Only the engine's thread calls it."""

    cost: float  # of one `propose` call, in steps of the model, until that is measured

    def backlog(self, proposal: Proposal) -> int:
        """How many of the sequence's tokens it must prefill before it can propose."""

    def propose(
        self, proposals: Sequence[Proposal], params: Sequence[SampleParams]
    ) -> Sequence[SampleOutput | None]:
        """One more draft token for each proposal; None where it has none in this step.

        Within a step, each call gets a subset of the previous call's proposals. The model's pages
        for the chunk's token and the draft so far are allocated, and shared with no other sequence.
        """

    def release_finished(self) -> None:
        """Frees what it holds for sequences that have ended."""

    def close(self) -> None: ...
